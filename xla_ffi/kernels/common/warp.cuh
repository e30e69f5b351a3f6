// Values that the lanes of a warp share.
#pragma once

#include "xla_ffi/kernels/common/numbers.h"

namespace jax_fattn {

INLINE int Lane() { return threadIdx.x % 32; }

// Tells the compiler that a value is the same in all lanes, so it can use uniform registers.
INLINE int Uniform(int value) { return __shfl_sync(~0u, value, 0); }

// Makes ptxas keep a value, which it would else compute again in every turn of a loop.
INLINE uint32_t Kept(uint32_t value) { return __shfl_sync(~0u, value, Lane()); }

INLINE int64_t SumOfLanes(int64_t value) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) value += __shfl_xor_sync(~0u, value, bit);
  return value;
}

}  // namespace jax_fattn
