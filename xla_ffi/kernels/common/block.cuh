// Sums over the threads of a block.
#pragma once

#include "xla_ffi/kernels/common/warp.cuh"

namespace jax_fattn {

INLINE int SumUpToLane(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_up_sync(~0u, value, distance);
    if (Lane() >= distance) value += before;
  }
  return value;
}

// Gives `total` plus the values of the threads before this one, and adds them all to `total`.
INLINE int SumBeforeThread(int value, int& total) {
  __shared__ int of_warps[32];
  const int warp = threadIdx.x / 32, in_warp = SumUpToLane(value);
  __syncthreads();  // The last call has been read.
  if (Lane() == 31) of_warps[warp] = in_warp;
  __syncthreads();
  const int of_warp = Lane() < blockDim.x / 32 ? of_warps[Lane()] : 0;
  const int before = total + __reduce_add_sync(~0u, Lane() < warp ? of_warp : 0) + in_warp - value;
  total += __reduce_add_sync(~0u, of_warp);
  return before;
}

}  // namespace jax_fattn
