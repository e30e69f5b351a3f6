// Calls NVIDIA's libraries without linking to them. Failures throw std::runtime_error.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace jax_fattn {

// A library that is already loaded, as JAX's are, wins over any other of that name.
inline void* OpenLibrary(const char* name, const char* remedy) {
  if (void* library = dlopen(name, RTLD_NOW)) return library;
  throw std::runtime_error(std::string("cannot load ") + dlerror() + ". " + remedy);
}

inline void* Symbol(void* library, const char* name) {
  if (void* symbol = dlsym(library, name)) return symbol;
  throw std::runtime_error(std::string(name) +
                           " is missing: upgrade the NVIDIA driver and JAX's CUDA packages");
}

}  // namespace jax_fattn

// cuda.h renames many functions to versioned ones, so names are expanded before they are quoted.
#define QUOTE(name) #name
#define LOOK_UP(library, name)                                                                 \
  [] {                                                                                         \
    static const auto found = reinterpret_cast<decltype(&name)>(Symbol(library, QUOTE(name))); \
    return found;                                                                              \
  }()
