// Eight features in 16 bytes, as the passes around the main kernel handle them.
#pragma once

#include "xla_ffi/kernels/sm90/backward/variant.cuh"

namespace jax_fattn::hopper::backward {

INLINE uint4 Narrow(const float (&x)[8]) {
  return {Pack<Element>(x[0], x[1]), Pack<Element>(x[2], x[3]), Pack<Element>(x[4], x[5]),
          Pack<Element>(x[6], x[7])};
}

// Sums over each kLanes neighbours. All the block's threads call this.
template <int kLanes>
INLINE float SumOfGroup(float value) {
#pragma unroll
  for (int bit = 1; bit < kLanes && bit < 32; bit *= 2) value += __shfl_xor_sync(~0u, value, bit);
  if constexpr (kLanes > 32) {
    __shared__ float of_warps[kPassThreads / 32];
    __syncthreads();
    if (Lane() == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = 0;
#pragma unroll
    for (int i = 0; i < kLanes / 32; ++i)
      value += of_warps[threadIdx.x / kLanes * (kLanes / 32) + i];
  }
  return value;
}

}  // namespace jax_fattn::hopper::backward
