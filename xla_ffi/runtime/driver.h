// Calls the CUDA driver. Failures throw std::runtime_error.
#pragma once

#include <cuda.h>

#include "xla_ffi/runtime/libraries.h"

#define DRIVER(name) LOOK_UP(DriverLibrary(), name)
#define CALL_DRIVER(name, ...) CheckDriver(DRIVER(name)(__VA_ARGS__), #name)

namespace jax_fattn {

inline void* DriverLibrary() {
  static void* const library = OpenLibrary("libcuda.so.1", "Install the NVIDIA driver");
  return library;
}

inline void CheckDriver(CUresult result, const char* function) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  DRIVER(cuGetErrorString)(result, &reason);
  throw std::runtime_error(std::string(function) + ": " + (reason ? reason : "unknown error"));
}

}  // namespace jax_fattn
