// Dropout on a lane's results, in both directions.
#pragma once

#include "xla_ffi/kernels/attention/config.cuh"
#include "xla_ffi/kernels/attention/dropout.h"
#include "xla_ffi/kernels/common/accumulator.cuh"

namespace jax_fattn {

inline constexpr bool kHasDropout = IS_SET(HAS_DROPOUT);

INLINE float KeptFactor(const Dropout& dropout) { return kHasDropout ? dropout.kept_factor : 1; }

// Zeroes the dropped weights. `own` are the words of the lane's rows, and `of_column(j)` is that of
// its j-th column.
template <int kSteps, typename OfColumn>
INLINE void DropP(const Dropout& dropout, uint32_t (&P)[kSteps][4], const uint32_t (&own)[2],
                  const OfColumn& of_column) {
#pragma unroll
  for (int j = 0; j < kSteps * 8 / kBytesOf<Element>; ++j) {
    const uint32_t word = of_column(j);
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      if (!dropout.Keeps(own[second], word)) ZeroP<Element>(P, ElementOf(second, j));
    }
  }
}

// Takes dP back through dropout, and subtracts delta. P times the result is dS.
INLINE float LessDelta(const Dropout& dropout, bool is_kept, float dp, float delta) {
  return kHasDropout ? fmaf(is_kept ? dp : 0, dropout.kept_factor, -delta) : dp - delta;
}

}  // namespace jax_fattn
