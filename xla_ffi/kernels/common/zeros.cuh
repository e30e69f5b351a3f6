// A warp writes zeros for tokens that take no part.
#pragma once

#include "xla_ffi/kernels/common/warp.cuh"

namespace jax_fattn {

// Zeroes those of the 32 tokens from `first` on that have a bit in `dead`. Each has so many words.
// Neighbours go together, since a narrow token would leave most lanes idle.
INLINE void ZeroTokens(void* array, int first, uint32_t dead, int words) {
  while (dead) {
    const uint32_t later = dead & (dead + (dead & -dead));  // All but the first run of bits.
    uint4* const run = static_cast<uint4*>(array) + int64_t{first + __ffs(dead) - 1} * words;
    const int count = __popc(dead ^ later) * words;
#pragma unroll 1
    for (int word = Lane(); word < count; word += 32) __stcs(run + word, uint4{});
    dead = later;
  }
}

}  // namespace jax_fattn
