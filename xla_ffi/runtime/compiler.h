// Compiles the kernels that are embedded in the library, with NVRTC. It needs no GPU.
// Failures throw std::runtime_error.
#pragma once

#include <string>
#include <vector>

#include "xla_ffi/runtime/config.h"

namespace jax_fattn {

struct SourceFile {
  const char *path, *text;
};

// embed_sources.py writes the definitions of these two.
const std::vector<SourceFile>& KernelSources();  // Everything under xla_ffi/kernels.
const char* BuildDigest();                       // It covers everything under xla_ffi.

// A file of kernels with its config.
struct Variant {
  std::string path;
  std::string architecture;  // For example "sm_90a".
  Config config;
  std::vector<const char*> kernels;

  std::string Name() const { return path + " for " + architecture + "\n" + config.text; }
};

struct Compiled {
  std::string cubin;  // It is PTX for an architecture such as "compute_80".
  std::string log;    // It has each kernel's registers and spills.
};

Compiled Compile(const Variant& variant);

// All that decides the result of Compile: the compiler, the variant and the build's digest.
std::string CompilationKey(const Variant& variant);

int NvrtcVersion();  // 12090 for 12.9.
std::vector<int> NvrtcArchitectures();

}  // namespace jax_fattn
