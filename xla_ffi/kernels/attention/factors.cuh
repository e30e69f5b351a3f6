// The factors of a warp's matrix product. Those of float32 are rounded to TF32, or kept exact.
#pragma once

#include "xla_ffi/kernels/attention/config.cuh"
#include "xla_ffi/kernels/common/mma.cuh"

namespace jax_fattn {

inline constexpr bool kIsExact = IS_SET(IS_EXACT);  // A product of float32 takes three of TF32.

// A fragment as it is multiplied. An exact one keeps what its rounding has left out.
template <int kWords>
struct Factor {
  uint32_t high[kWords], low[kWords];

  Factor() = default;
  INLINE explicit Factor(const uint32_t* words, bool is_rounded = false) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      high[i] = kIsWide<Element> && !is_rounded ? NearestTf32(words[i]) : words[i];
      if (kIsExact) low[i] = __float_as_uint(__uint_as_float(words[i]) - __uint_as_float(high[i]));
    }
  }
};

// A logit must get the same bits whichever factor has the keys.
template <bool kFirstHasKeys = false>
INLINE void AddProduct(float* sums, const Factor<4>& a, const Factor<2>& b) {
  if (!kIsExact) return MmaSync<Element>(sums, a.high, b.high);
  float own[4] = {};  // The tensor cores round sums toward zero, which must not build up.
  MmaSync<Element>(own, kFirstHasKeys ? a.high : a.low, kFirstHasKeys ? b.low : b.high);
  MmaSync<Element>(own, kFirstHasKeys ? a.low : a.high, kFirstHasKeys ? b.high : b.low);
  MmaSync<Element>(own, a.high, b.high);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += own[i];
}

}  // namespace jax_fattn
