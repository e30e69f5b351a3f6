// The two products in float32, a warp at a time. wgmma would cut its factors to TF32 rather than
// round them, and cannot sum across the rows of the values.
#pragma once

#include "xla_ffi/kernels/attention/factors.cuh"
#include "xla_ffi/kernels/sm90/decode/shared.cuh"

namespace jax_fattn::hopper::decode {

template <typename Queries, typename Keys>
INLINE void MultiplyWideKeys(const Queries& queries, const Keys& keys,
                             float (&dots)[kKeyTile / 2]) {
#pragma unroll
  for (int step = 0; step < kHeadSize / 8; ++step) {
    uint32_t words[4];
    Ldmatrix(queries.FragmentAddress(threadIdx.x / 32 % 4 * 16, step), words);
    const Factor<4> own(words);
#pragma unroll
    for (int first = 0; first < kKeyTile; first += 16) {
      Ldmatrix(keys.FragmentAddress(first, step), words);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t of_eight[] = {words[i], words[i + 2]};
        AddProduct(dots + first / 2 + 4 * i, own, Factor<2>(of_eight));
      }
    }
  }
}

template <typename Values, int kSteps, int kCount>
INLINE void AddWideValues(const uint32_t (&P)[kSteps][4], const Values& values,
                          float (&sums)[kCount]) {
  // P's columns are out of order, so that a lane has two neighbouring keys.
  uint32_t firsts[2];
#pragma unroll
  for (int odd = 0; odd < 2; ++odd)
    firsts[odd] = values.WordAddress(ColumnOfLane(odd), Lane() / 16) + Lane() / 4 % 4 * 4;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const Factor<4> own(P[step]);
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      uint32_t words[2];
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        words[odd] = LoadInteger((firsts[odd] ^ i % 4 * 32) + i / 4 * Values::kPanelBytes +
                                 8 * step * kRowBytes);
      }
      AddProduct(sums + 4 * i, own, Factor<2>(words));
    }
  }
}

}  // namespace jax_fattn::hopper::decode
