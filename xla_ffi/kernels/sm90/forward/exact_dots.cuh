// A warp multiplies FP8 queries and keys again, in float16. wgmma keeps about 14 bits of a sum of
// FP8 products, which is too few beside a large logit.
#pragma once

#include "xla_ffi/kernels/sm90/forward/visibility.cuh"

namespace jax_fattn::hopper::forward {

// Sets the dot products of those of the lane's rows, times `sign`, and adds zeros to the others.
// It takes sixteen features at a time, since few registers are free.
template <typename Queries, typename Keys>
INLINE void MakeExactDots(const Queries& queries, const Keys& keys, const bool (&rows)[2],
                          uint32_t sign, Logits& dots) {
#pragma unroll
  for (int i = 0; i < kKeyTile / 2; ++i) dots[i] = rows[i / 2 % 2] ? 0 : dots[i];
#pragma unroll 1
  for (int word = 0; word < kHeadSize / 16; ++word) {
    uint32_t query[4];
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const uint32_t bytes =
          LoadInteger(queries.WordAddress(QueryOfLane(second), word) + Lane() % 4 * 4);
      ToHalves(Element{}, rows[second] ? bytes ^ sign : 0, query[second], query[second + 2]);
    }
    const uint32_t first = keys.WordAddress(RowInWarp(0), word) + Lane() % 4 * 4;
#pragma unroll
    for (int eight = 0; eight < kKeyTile / 8; ++eight) {
      uint32_t key[2];
      ToHalves(Element{}, LoadInteger(first + eight * 8 * kRowBytes), key[0], key[1]);
      MmaSync<Float16>(dots + 4 * eight, query, key);
    }
  }
}

}  // namespace jax_fattn::hopper::forward
