// A warp multiplies FP8 queries and keys again, in float16. wgmma keeps about 14 bits of a sum of
// FP8 products, which is too few beside a large logit.
#pragma once

#include "xla_ffi/kernels/sm90/forward/visibility.cuh"

namespace jax_fattn::hopper::forward {

// Large products that cancel leave a small logit, but drown the others as a large one does. This
// gives the sum of the squared products of a lane's row with the last key that it sees.
template <typename Queries, typename Keys>
INLINE float SquaredProducts(const Queries& queries, const Keys& keys, const Logits& dots,
                             int second) {
  int last = -8;
#pragma unroll
  for (int j = 0; j < kKeyTile / 4; ++j)
    if (dots[ElementOf(second, j)] != -Infinity()) last = j / 2 * 8 + j % 2;
  last += Lane() % 4 * 2;
  last = max(last, __shfl_xor_sync(~0u, last, 1));
  last = max(max(last, 0), __shfl_xor_sync(~0u, last, 2));
  float sum = 0;
#pragma unroll 1
  for (int pair = Lane() % 4; pair < kHeadSize / 2; pair += 4) {
    const auto read = [&](const auto& tile, int row) {
      const uint32_t bytes = LoadInteger(tile.WordAddress(row, pair / 8) + pair / 2 % 4 * 4);
      uint32_t halves[2];
      ToHalves(Element{}, bytes, halves[0], halves[1]);
      return Unpack<Float16>(Lane() % 2 ? halves[1] : halves[0]);
    };
    const float2 query = read(queries, QueryOfLane(second)), key = read(keys, last);
    sum += query.x * key.x * (query.x * key.x), sum += query.y * key.y * (query.y * key.y);
  }
  return SumOfQuad(sum);
}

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
