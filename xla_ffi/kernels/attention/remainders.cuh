// Writes a forward's results with their remainders, and joins them again.
#pragma once

#include "xla_ffi/kernels/attention/remainders.h"
#include "xla_ffi/kernels/common/accumulator.cuh"

namespace jax_fattn {

// A remainder's step is this many bits above float32's last.
template <typename T>
inline constexpr int kRemainderShift = kIsHalf<T> ? 5 : 8;

// Packs the remainders of two neighbours, in the low half.
template <typename T>
INLINE uint32_t PackRemainders(float low, float high) {
  const auto in_second_byte = [](float x, float rounded) {
    constexpr int kStep = 1 << kRemainderShift<T>;
    int steps = min(__float_as_int(x) - __float_as_int(rounded) + kStep / 2, 128 * kStep - 1);
    if (kIsHalf<T>) steps = max(steps, -128 * kStep);  // A subnormal is further off.
    return steps * (256 / kStep);
  };
  const float2 rounded = Unpack<T>(Pack<T>(low, high));
  return __byte_perm(in_second_byte(low, rounded.x), in_second_byte(high, rounded.y), 0x51);
}

template <typename T>
INLINE uint32_t PackRemainders(const float4& x) {
  return __byte_perm(PackRemainders<T>(x.x, x.y), PackRemainders<T>(x.z, x.w), 0x5410);
}

// Eight features of an output, as they were before they were rounded.
template <typename T>
INLINE void Restore(const uint4& word, const uint2& remainders, float (&features)[8]) {
  Widen<T>(word, features);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int steps = static_cast<signed char>((i < 4 ? remainders.x : remainders.y) >> i % 4 * 8);
    features[i] = __int_as_float(__float_as_int(features[i]) + steps * (1 << kRemainderShift<T>));
  }
}

// Gives the remainders of the four words from `first` on, of one of the lane's rows. Lane c of each
// four gets all of word c.
template <typename T, int kCount>
INLINE uint2 RemaindersOfWords(const float (&result)[kCount], int second, float factor, int first) {
  uint32_t pairs[4] = {};
#pragma unroll
  for (int i = 0; i < 4 && first + i < kCount / 4; ++i) {
    const int element = ElementOf(second, 2 * (first + i));
    pairs[i] = PackRemainders<T>(result[element] * factor, result[element + 1] * factor);
  }
  const bool is_upper = Lane() & 2, is_odd = Lane() & 1;
  uint32_t low = __byte_perm(pairs[0], pairs[1], 0x5410),
           high = __byte_perm(pairs[2], pairs[3], 0x5410);
  const uint32_t far = __shfl_xor_sync(~0u, is_upper ? low : high, 2);
  low = is_upper ? far : low, high = is_upper ? high : far;
  const uint32_t own = __byte_perm(low, high, is_odd ? 0x7632 : 0x5410);
  const uint32_t near = __shfl_xor_sync(~0u, __byte_perm(low, high, is_odd ? 0x5410 : 0x7632), 1);
  return {__byte_perm(own, near, is_odd ? 0x1054 : 0x5410),
          __byte_perm(own, near, is_odd ? 0x3276 : 0x7632)};
}

// Stores as StoreRow, where `remainders` is the vector's place among those of the output.
template <typename T, bool kWithRemainders, bool kMayBeShort = false, int kCount>
INLINE void StoreOutput(const float (&result)[kCount], int second, float factor, uint4* vector,
                        uint2* remainders, bool exists, int words) {
  StoreRow<T, kMayBeShort>(result, second, factor, vector, exists, words,
                           [&](int first, bool is_stored) {
                             if (!kWithRemainders) return;
                             StoreIf(is_stored, remainders + Lane() % 4 + first,
                                     RemaindersOfWords<T>(result, second, factor, first));
                           });
}

// What multiplies a query's sum of weighted values.
INLINE float FactorOf(const Totals& totals, float sink) {
  const float of_sink = sink == -Infinity() ? 0 : Exp2((sink - totals.reference) * kLog2E);
  return totals.exact == 0 ? 0 : __fdividef(1, totals.exact + of_sink);
}

// Stores the scalars of the query at `index`, to those arrays that there are.
template <typename T, bool kWithRemainders = true>
INLINE void StoreScalars(bool speaks, const Totals& totals, float* lses,
                         const Remainders& remainders, int64_t index) {
  const float log = kIsWide<T> ? logf(totals.exact) : __logf(totals.exact);
  const float lse = __fadd_rn(totals.reference, log);
  StoreIf(speaks && lses, lses + index, lse);
  if (!kWithRemainders) return;
  speaks = speaks && remainders.factor;
  // The factor is found as a step from one, which keeps the quick division's error out of it.
  const float step = __fdividef(totals.exact - totals.rounded, totals.rounded);
  StoreIf(speaks, remainders.factor + index, 1 + step);
  StoreIf(speaks, remainders.lse + index, (totals.reference - lse) + log);
}

}  // namespace jax_fattn
