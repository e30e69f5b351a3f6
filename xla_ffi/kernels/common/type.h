// The element types of arrays. For the host and the device.
#pragma once

#include "xla_ffi/kernels/common/numbers.h"

namespace jax_fattn {

enum class Type : int64_t { kNone, kF16, kBF16, kF32, kE4M3, kE5M2 };

inline const char* Name(Type type) {
  constexpr const char* kNames[] = {"none",    "float16",       "bfloat16",
                                    "float32", "float8_e4m3fn", "float8_e5m2"};
  return kNames[static_cast<int>(type)];
}

inline bool IsFp8(Type type) { return type == Type::kE4M3 || type == Type::kE5M2; }
inline int64_t ByteWidth(Type type) { return IsFp8(type) ? 1 : type == Type::kF32 ? 4 : 2; }

}  // namespace jax_fattn
