// The macros that tell a kernel's source which variant to be.
#pragma once

#include <string>

#include "xla_ffi/runtime/compiler.h"
#include "xla_ffi/runtime/types.h"

namespace jax_fattn::hopper {

inline std::string Macro(const std::string& name, int64_t value) {
  return name + "=" + std::to_string(value);
}

inline std::string ElementMacro(Type type, const std::string& name = "ELEMENT") {
  constexpr const char* kTypes[] = {"Absent", "Float16", "BFloat16", "Float32", "E4M3", "E5M2"};
  return name + "=" + kTypes[static_cast<int>(type)];
}

}  // namespace jax_fattn::hopper
