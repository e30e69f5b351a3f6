// Which terms a variant has, from its macros, and their arithmetic on a lane's results.
#pragma once

#include "xla_ffi/kernels/attention/remainders.cuh"
#include "xla_ffi/kernels/attention/score.h"

namespace jax_fattn {

using Bias = BIAS;
inline constexpr bool kHasBias = HAS_BIAS, kBiasHasLines = BIAS_HAS_LINES;
inline constexpr bool kHasKeptKeys = HAS_KEPT_KEYS, kHasSlopes = HAS_SLOPES;
inline constexpr bool kHasDropout = HAS_DROPOUT, kHasScales = HAS_SCALES;
// Then the dot products are scaled first, and the softmax sees the logits themselves.
inline constexpr bool kHasAddend = kHasBias || kHasSlopes;

// Of a word of the bias, with ones where its keys are kept.
INLINE uint32_t WithKeptKeys(uint32_t word, uint32_t kept) {
  constexpr uint32_t kHidden = kIsWide<Bias> ? 0xff800000 : kIsHalf<Bias> ? 0xfc00fc00 : 0xff80ff80;
  return kHasKeptKeys ? (word & kept) | (kHidden & ~kept) : word;
}

// Two neighbours of a float32 bias, and the two halves that say if they are kept.
INLINE float2 WidePair(uint32_t first, uint32_t second, uint32_t kept) {
  return {__uint_as_float(WithKeptKeys(first, __byte_perm(kept, 0, 0x1010))),
          __uint_as_float(WithKeptKeys(second, __byte_perm(kept, 0, 0x3232)))};
}

INLINE float WithSlope(float bias, float slope, float distance) {
  if (!kHasSlopes) return bias;
  return kHasBias ? fmaf(fabsf(distance), -slope, bias) : __fmul_rn(fabsf(distance), -slope);
}

// A row's traced scale, and a static one with it.
INLINE float TracedScale(const Terms& terms, int row) {
  return kHasScales ? __int_as_float(__ldg(terms.scales.data + row * terms.scales.stride)) : 1;
}
INLINE float Scaled(float scale, float traced) {
  return kHasScales ? fminf(scale * traced, kLargestFloat) : scale;
}

// Finds which of a lane's two rows have a key that the bias does not mask. The logits cannot tell,
// since dot products may be as low.
class ShownQueries {
 public:
  INLINE void Restart() { rows_ = 0; }

  // Whether a look at these sets of columns could tell the warp more.
  INLINE bool MayGrow(const uint32_t (&visible)[2]) const {
    return __any_sync(~0u, (visible[0] && !(rows_ & 1)) || (visible[1] && !(rows_ & 2)));
  }

  // `read(visit)` calls `visit(element, bias)` for some of the lane's elements.
  template <typename Read>
  INLINE void Look(const uint32_t (&visible)[2], const Read& read) {
    uint32_t shown[2] = {};
    read([&](int i, float bias) {
      if (!(bias < kMaskingBias)) shown[i / 2 % 2] |= 1u << (i / 4 * 2 + i % 2);
    });
    rows_ |= IsAnyInQuad(shown[0] & visible[0]) + 2 * IsAnyInQuad(shown[1] & visible[1]);
  }

  // A masked row has no weights.
  INLINE Totals Mask(int second, const Totals& totals) const {
    return !kHasBias || rows_ >> second & 1 ? totals : Totals{totals.reference, 0, 0};
  }

 private:
  uint32_t rows_ = 0;
};

INLINE float KeptFactor(const Terms& terms) { return kHasDropout ? terms.kept_factor : 1; }

// Zeroes the dropped ones. `own` are the words of the lane's rows, and `of_column(j)` of its j-th
// column.
template <typename Element, int kSteps, typename OfColumn>
INLINE void DropP(const Terms& terms, uint32_t (&P)[kSteps][4], const uint32_t (&own)[2],
                  const OfColumn& of_column) {
#pragma unroll
  for (int j = 0; j < kSteps * 8 / kBytesOf<Element>; ++j) {
    const uint32_t word = of_column(j);
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      if (!terms.Keeps(own[second], word)) ZeroP<Element>(P, ElementOf(second, j));
    }
  }
}

}  // namespace jax_fattn
