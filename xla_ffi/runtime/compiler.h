// Compiles the kernels that are embedded in the library, with NVRTC. It needs no GPU.
// Failures throw std::runtime_error.
#pragma once

#include <string>
#include <vector>

namespace jax_fattn {

struct SourceFile {
  const char *path, *text;
};

// embed_sources.py writes the definitions of these two.
const std::vector<SourceFile>& KernelSources();  // Everything under xla_ffi/kernels.
const char* BuildDigest();                       // Of everything under xla_ffi.

// A file of kernels with its configuration.
struct Variant {
  std::string path;
  std::string architecture;         // As "sm_90a".
  std::vector<std::string> macros;  // As "NAME=value".
  std::vector<const char*> kernels;

  std::string Name() const;
};

struct Compiled {
  std::string cubin;
  std::string log;  // With each kernel's registers and spills.
};

Compiled Compile(const Variant& variant);

// All that decides the result of Compile: the compiler, its options and the sources.
std::string CompilationKey(const Variant& variant);

int NvrtcVersion();  // 12090 for 12.9.
std::vector<int> NvrtcArchitectures();

}  // namespace jax_fattn
