// What the host tells the TMA about an array.
#pragma once

#include "xla_ffi/kernels/common/numbers.h"

namespace jax_fattn {

inline constexpr int kPanelWidth = 64;  // The features in a row of 128 bytes, the swizzle's span.

// The length of a clipped map's axis of tokens. See launch/tensor_maps.h.
inline constexpr int kClippedTokens = 1 << 30;

// A CUtensorMap.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

}  // namespace jax_fattn
