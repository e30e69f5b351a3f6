// Calls the CUDA driver without linking to it.
#ifndef XLA_FFI_DRIVER_H_
#define XLA_FFI_DRIVER_H_

#include <cuda.h>

namespace jax_fattn {

// All three throw std::runtime_error.
void* DriverLibrary();
void* Symbol(void* library, const char* name);
void Check(CUresult result, const char* function);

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
