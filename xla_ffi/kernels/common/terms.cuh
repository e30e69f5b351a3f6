// Which terms a variant has, from its macros, and their arithmetic on a lane's results.
#ifndef XLA_FFI_KERNELS_COMMON_TERMS_CUH_
#define XLA_FFI_KERNELS_COMMON_TERMS_CUH_

#include "xla_ffi/kernels/common/accumulator.cuh"
#include "xla_ffi/kernels/common/terms.h"

namespace jax_fattn {

using Bias = BIAS;
inline constexpr bool kHasBias = HAS_BIAS, kBiasHasLines = BIAS_HAS_LINES;
inline constexpr bool kHasKeptKeys = HAS_KEPT_KEYS, kHasSlopes = HAS_SLOPES;
inline constexpr bool kHasDropout = HAS_DROPOUT;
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

// Of what a softmax has finished with.
template <typename Row>
INLINE Row WithTerms(const Terms& terms, Row row) {
  if (kHasDropout) row.factor *= terms.kept_factor;
  if (kHasBias && row.reference < kMaskedLogit) row.factor = 0, row.residual = -Infinity();
  return row;
}

// Zeroes the dropped ones. `own` are the words of the lane's rows, and `of_column(j)` of its j-th
// column.
template <typename Element, int kSteps, typename OfColumn>
INLINE void DropWeights(const Terms& terms, uint32_t (&weights)[kSteps][4],
                        const uint32_t (&own)[2], const OfColumn& of_column) {
#pragma unroll
  for (int j = 0; j < kSteps * 8 / kBytesOf<Element>; ++j) {
    const uint32_t word = of_column(j);
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      if (!terms.Keeps(own[second], word)) ZeroWeight<Element>(weights, ElementOf(second, j));
    }
  }
}

}  // namespace jax_fattn

#endif  // XLA_FFI_KERNELS_COMMON_TERMS_CUH_
