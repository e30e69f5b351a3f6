// What both backwards do with 64 vectors and 64 keys. One warpgroup makes P, and the other dS.
#pragma once

#include "xla_ffi/kernels/sm90/lists/gather.cuh"

namespace jax_fattn::hopper::lists {

using Dots = float[kRows / 2];
using Fragments = Narrowed<Element, kRows>;

// In float16, P and dS come times a power of two that makes them fit. This undoes it.
INLINE float LastFactor(const Params& p, int pair) {
  return kIsHalf<Element> ? p.scalars[p.VectorOf(pair, 0)].dslope : 1;
}

// P, and for dS the product of P and the score's derivative. `hide(x, value)` sets hidden pairs.
class Probabilities {
 public:
  template <typename Hide>
  INLINE Probabilities(Dots& dots, const Score& score, const QueryScalars (&rows)[2],
                       const Hide& hide) {
    Dots derivatives;
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const Logit logit = score.Of(dots[i], 0, 0, 0);
      dots[i] = logit.value, derivatives[i] = logit.derivative;
    }
    const auto is_huge = [](float lse) { return fabsf(lse) > kHugeLse && lse < Infinity(); };
    float scale = score.scale() * kLog2E;
    float offsets[2] = {rows[0].log2_remainder, rows[1].log2_remainder};
    if (__any_sync(~0u, is_huge(rows[0].lse) || is_huge(rows[1].lse))) {
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i)
        dots[i] = LessLse<false>(dots[i], score.scale(), rows[i / 2 % 2].lse);
      scale = kLog2E;
    } else {
      offsets[0] -= rows[0].lse * kLog2E, offsets[1] -= rows[1].lse * kLog2E;
    }
    hide(dots, -Infinity());
#pragma unroll
    for (int i = 0; i < kRows / 2; i += 2) {
      const float low = Exp2(fmaf(dots[i], scale, offsets[i / 2 % 2]));
      const float high = Exp2(fmaf(dots[i + 1], scale, offsets[i / 2 % 2]));
      SetP<Element>(P_, i, low, high);
      // The derivative of a hidden pair may be NaN.
      SetP<Element>(chained_P_, i, low == 0 ? 0 : low * derivatives[i],
                    high == 0 ? 0 : high * derivatives[i + 1]);
    }
  }

  // It stores from fragment `first` on.
  template <typename AnyTile>
  INLINE void Put(const AnyTile& p_tile, const AnyTile& ds_tile, int first = 0) const {
    PutFragments(p_tile, P_, first);
    if (!kIsLinear) PutFragments(ds_tile, chained_P_, first);
    FenceProxyAsync();
  }

 private:
  Fragments P_, chained_P_;
};

// It has the scale in it, so that one sum can take the products of both P and dS.
template <typename AnyTile, typename Hide>
INLINE void PutDS(Dots& dP, const Score& score, const QueryScalars (&rows)[2], const Hide& hide,
                  const AnyTile& p_tile, const AnyTile& ds_tile, int first = 0) {
  hide(dP, 0);  // They can be infinite, and zero times that is NaN.
  const float scale = score.dot_scale();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    uint32_t words[4];
    Ldmatrix((kIsLinear ? p_tile : ds_tile).FragmentAddress(FirstRowOfWarp(), first + step), words);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float offset = -rows[i % 2].delta * scale, *own = dP + 8 * step + 2 * i;
      words[i] = Times<Element>(words[i], fmaf(own[0], scale, offset), fmaf(own[1], scale, offset));
    }
    Stmatrix(ds_tile.FragmentAddress(FirstRowOfWarp(), first + step), words);
  }
  FenceProxyAsync();
}

// Issues the product of the transpose of P or dS with some vectors.
template <int kCount>
INLINE void MultiplyByKey(float (&sum)[kCount], const SmemDescriptor& pairs,
                          const SmemDescriptor& vectors, bool adds = true) {
#pragma unroll
  for (int i = 0; i < kRows / 16; ++i)
    Wgmma<Element, kByRows>(sum, pairs.Rows(i), vectors.Rows(i), adds || i > 0);
}

// Issues the product of dS with so many keys.
template <int kKeys, int kCount>
INLINE void MultiplyByQuery(float (&sum)[kCount], const SmemDescriptor& dS,
                            const SmemDescriptor& keys, bool adds = true) {
#pragma unroll
  for (int i = 0; i < kKeys / 16; ++i)
    Wgmma<Element, kColumnsByRows>(sum, dS.Columns(i), keys.Rows(i), adds || i > 0);
}

}  // namespace jax_fattn::hopper::lists
