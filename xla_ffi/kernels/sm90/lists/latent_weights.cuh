// The key weights of a latent. A warp keeps each tile's P in the workspace, since only the end of
// the list tells what multiplies it.
#pragma once

#include "xla_ffi/kernels/sm90/lists/latent.cuh"

namespace jax_fattn::hopper::lists {

INLINE uint4* KeptWords(const Params& p, int tile) {
  const int64_t first = int64_t{blockIdx.x} * (p.count / kRows) + tile;
  return p.kept + first * (kKeptWords * 128) + threadIdx.x;
}

// `factors` have rescaled all the tiles before this one.
INLINE void KeepP(const Params& p, int tile, const uint32_t (&P)[4][4], const float (&factors)[2]) {
  uint4* const words = KeptWords(p, tile);
#pragma unroll
  for (int i = 0; i < 4; ++i) StoreIf</*kIsStreamed=*/true>(true, words + 128 * i, P[i]);
  StoreIf(true, reinterpret_cast<float2*>(words + 128 * 4), {factors[0], factors[1]});
}

// Sums the lane's columns over the warp's rows. Each lane is left with two adjacent ones.
template <int kCount>
INLINE float2 SumOverRows(const float (&columns)[kCount]) {
  if constexpr (kCount == 2) {
    return {columns[0], columns[1]};
  } else {
    float kept[kCount / 2];
#pragma unroll
    for (int j = 0; j < kCount / 2; ++j) {
      const bool is_upper = Lane() & kCount;
      const float low = columns[j], high = columns[j + kCount / 2];
      kept[j] = (is_upper ? high : low) + __shfl_xor_sync(~0u, is_upper ? low : high, kCount);
    }
    return SumOverRows(kept);
  }
}

// `last` is what multiplies the sums of the lane's rows in the end.
INLINE void StoreKeyWeights(const Params& p, const Item& item, int tiles, float2 last) {
  const int64_t warp = (p.ListOf(item.pair, item.token) * p.units.value + item.unit) * 4;
  float* const weights = p.lists.weights + (warp + threadIdx.x / 32) * p.count + 2 * Lane();
  constexpr int kBatch = 8;  // The loads of so many tiles are under way at once.
#pragma unroll 1
  for (int end = tiles; end > 0; end -= kBatch) {
    uint4 P[kBatch][4];
    float2 factors[kBatch];
#pragma unroll
    for (int back = 0; back < kBatch; ++back) {
      const uint4* const words = KeptWords(p, max(end - 1 - back, 0));
#pragma unroll
      for (int i = 0; i < 4; ++i) P[back][i] = __ldcs(words + 128 * i);
      factors[back] = __ldcs(reinterpret_cast<const float2*>(words + 128 * 4));
    }
#pragma unroll
    for (int back = 0; back < kBatch; ++back) {
      float columns[16];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint4& word = P[back][i / 2];
        const float2 first = Unpack<Element>(i % 2 ? word.z : word.x);
        const float2 second = Unpack<Element>(i % 2 ? word.w : word.y);
        columns[2 * i] = first.x * last.x + second.x * last.y;
        columns[2 * i + 1] = first.y * last.x + second.y * last.y;
      }
      const int tile = end - 1 - back;
      StoreIf(tile >= 0, reinterpret_cast<float2*>(weights + tile * kRows), SumOverRows(columns));
      last = {last.x * factors[back].x, last.y * factors[back].y};
    }
  }
}

}  // namespace jax_fattn::hopper::lists
