// XLA's arithmetic on integers, where C++ leaves it undefined. For the host and the device.
#pragma once

#include "xla_ffi/kernels/common/numbers.h"

namespace jax_fattn::mod {

template <typename T>
inline constexpr bool kIsSigned = T(-1) < 0;
template <typename T>
inline constexpr int kBitsOf = 8 * sizeof(T);

template <typename T>
inline uint32_t BitsOf(T x) {
  return uint32_t(x) << (32 - kBitsOf<T>) >> (32 - kBitsOf<T>);
}

template <typename T>
inline T Greater(T a, T b) {
  return a > b ? a : b;
}
template <typename T>
inline T Lesser(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
inline T Quotient(T a, T b) {
  return b == 0 ? T(-1) : kIsSigned<T> && b == T(-1) ? T(-uint32_t(a)) : T(a / b);
}
template <typename T>
inline T Remainder(T a, T b) {
  return b == 0 ? a : kIsSigned<T> && b == T(-1) ? T(0) : T(a % b);
}

template <typename T>
inline T ShiftedLeft(T x, T by) {
  return BitsOf(by) < kBitsOf<T> ? uint32_t(x) << by : 0;
}
template <typename T>
inline T ShiftedRight(T x, T by) {
  return BitsOf(by) < kBitsOf<T> ? BitsOf(x) >> by : 0;
}
template <typename T>
inline T ShiftedRightWithSign(T x, T by) {
  const int32_t in_front = uint32_t(x) << (32 - kBitsOf<T>);
  return in_front >> (32 - kBitsOf<T>) >> Lesser<uint32_t>(BitsOf(by), 31);
}

// It saturates, and NaN becomes zero.
template <typename T>
inline T Truncated(float x) {
  constexpr uint32_t kMost = ~0u >> (32 - kBitsOf<T> + kIsSigned<T>);
  constexpr T kLeast = kIsSigned<T> ? T(~kMost) : 0;
  return x != x ? T(0) : x >= float(kMost) ? T(kMost) : x <= float(kLeast) ? kLeast : T(x);
}

inline float Product(float a, float b) { return a * b; }
template <typename T>
inline T Product(T a, T b) {
  return uint32_t(a) * uint32_t(b);
}

template <int kExponent, typename T>
inline T Power(T x) {
  if constexpr (kExponent < 0) {
    return 1 / Power<-kExponent>(x);
  } else if constexpr (kExponent < 2) {
    return kExponent ? x : T(1);
  } else {
    const T even = Power<kExponent / 2>(Product(x, x));
    return kExponent % 2 ? Product(even, x) : even;
  }
}

}  // namespace jax_fattn::mod
