// Calls the CUDA driver without linking to it.
#ifndef XLA_FFI_DRIVER_H_
#define XLA_FFI_DRIVER_H_

#include <cuda.h>

#include <string>

namespace jax_fattn {

// All of these throw std::runtime_error.
void* DriverLibrary();
void* Symbol(void* library, const char* name);
void Check(CUresult result, const char* function);

// A CUlibrary belongs to no context: the driver loads it into each device on first use.
CUlibrary LoadImage(const void* fatbin);
CUkernel FindKernel(CUlibrary library, const std::string& name);
void LaunchGrid(CUkernel kernel, unsigned blocks, unsigned threads, unsigned shared_bytes,
                const void* params, CUstream stream);

}  // namespace jax_fattn

// cuda.h renames many functions to versioned ones, so names are expanded before they are quoted.
#define QUOTE(name) #name
#define LOOK_UP(library, name)                                                                 \
  [] {                                                                                         \
    static const auto found = reinterpret_cast<decltype(&name)>(Symbol(library, QUOTE(name))); \
    return found;                                                                              \
  }()
#define DRIVER(name) LOOK_UP(DriverLibrary(), name)
#define CALL_DRIVER(name, ...) Check(DRIVER(name)(__VA_ARGS__), #name)

#endif  // XLA_FFI_DRIVER_H_
