// The element types of arrays. For the host and the device.
#pragma once

#include "xla_ffi/kernels/common/numbers.h"

namespace jax_fattn {

enum class Type : int64_t { kNone, kF16, kBF16, kF32, kE4M3, kE5M2 };

}  // namespace jax_fattn
