#include "xla_ffi/runtime/compiler.h"

#include <nvrtc.h>

#include <filesystem>
#include <memory>

#include "xla_ffi/runtime/device.h"
#include "xla_ffi/runtime/libraries.h"

#define CALL_NVRTC(name, ...) CheckNvrtc(LOOK_UP(Nvrtc().library, name)(__VA_ARGS__), #name)

namespace jax_fattn {
namespace {

// An NVRTC that JAX has loaded comes first. A driver refuses the code of a later major release.
void* FindNvrtc() {
  const int driver = DriverVersion() / 1000;
  for (int flags : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
    for (int major = driver == 12 ? 12 : 13; major >= 12; --major) {
      const std::string name = "libnvrtc.so." + std::to_string(major);
      if (void* library = dlopen(name.c_str(), flags)) return library;
    }
  }
  throw std::runtime_error(
      "no NVRTC fits the driver: install jax-fattn[cuda12], or with a driver from 580 on "
      "jax-fattn[cuda13]");
}

struct Installation {
  void* library;
  int version;
  std::string identity;
};

Installation OpenNvrtc() {
  void* library = FindNvrtc();
  void* get_version = Symbol(library, "nvrtcVersion");
  int major, minor;
  reinterpret_cast<decltype(&nvrtcVersion)>(get_version)(&major, &minor);
  const std::string version = std::to_string(major) + "." + std::to_string(minor);
  Dl_info info;
  dladdr(get_version, &info);
  const std::filesystem::path file = info.dli_fname;
  // NVRTC opens this by its bare name, and pip's build of 13.0 does not look beside itself.
  dlopen((file.parent_path() / ("libnvrtc-builtins.so." + version)).c_str(), RTLD_NOW);
  // It reports no patch level, for which its size stands in.
  std::error_code ignored;
  return {library, 1000 * major + 10 * minor,
          "NVRTC " + version + " " + std::to_string(file_size(file, ignored))};
}

const Installation& Nvrtc() {
  static const auto* const installation = new Installation(OpenNvrtc());
  return *installation;
}

void CheckNvrtc(nvrtcResult result, const char* function) {
  if (result == NVRTC_SUCCESS) return;
  throw std::runtime_error(std::string(function) + ": " +
                           LOOK_UP(Nvrtc().library, nvrtcGetErrorString)(result));
}

}  // namespace

Compiled Compile(const Variant& variant) {
  std::vector<const char*> paths, texts;
  for (const SourceFile& file : KernelSources())
    paths.push_back(file.path), texts.push_back(file.text);
  const std::string architecture = "-arch=" + variant.architecture;
  const char* options[] = {"-std=c++17", "-default-device", "--ptxas-options=-v",
                           architecture.c_str()};

  nvrtcProgram program;
  const std::string source = variant.config.text + "#include \"" + variant.path + "\"\n";
  CALL_NVRTC(nvrtcCreateProgram, &program, source.c_str(), "variant.cu", texts.size(), texts.data(),
             paths.data());
  const auto destroy = LOOK_UP(Nvrtc().library, nvrtcDestroyProgram);
  const std::unique_ptr<nvrtcProgram, decltype(destroy)> owner(&program, destroy);
  const nvrtcResult result =
      LOOK_UP(Nvrtc().library, nvrtcCompileProgram)(program, std::size(options), options);

  Compiled compiled;
  size_t bytes;
  CALL_NVRTC(nvrtcGetProgramLogSize, program, &bytes);
  // The log is without the final zero, for which a string has room.
  compiled.log.resize(bytes - 1);
  CALL_NVRTC(nvrtcGetProgramLog, program, compiled.log.data());
  if (result != NVRTC_SUCCESS) {
    throw std::runtime_error(Nvrtc().identity + " cannot compile " + variant.Name() + compiled.log);
  }
  if (variant.architecture.rfind("compute_", 0) == 0) {
    CALL_NVRTC(nvrtcGetPTXSize, program, &bytes);
    compiled.cubin.resize(bytes);
    CALL_NVRTC(nvrtcGetPTX, program, compiled.cubin.data());
    return compiled;
  }
  CALL_NVRTC(nvrtcGetCUBINSize, program, &bytes);
  compiled.cubin.resize(bytes);
  CALL_NVRTC(nvrtcGetCUBIN, program, compiled.cubin.data());
  return compiled;
}

std::string CompilationKey(const Variant& variant) {
  return Nvrtc().identity + "\n" + BuildDigest() + "\n" + variant.Name();
}

int NvrtcVersion() { return Nvrtc().version; }

std::vector<int> NvrtcArchitectures() {
  int count;
  CALL_NVRTC(nvrtcGetNumSupportedArchs, &count);
  std::vector<int> architectures(count);
  CALL_NVRTC(nvrtcGetSupportedArchs, architectures.data());
  return architectures;
}

}  // namespace jax_fattn
