// The narrow types, which kernels handle as bits in pairs, and special values of float.
#pragma once

#include "xla_ffi/kernels/common/numbers.h"

namespace jax_fattn {

struct Float16 {};
struct BFloat16 {};
struct Float32 {};
struct Absent {};
struct E4M3 {};
struct E5M2 {};

template <typename T>
inline constexpr bool kIsHalf = false;
template <>
inline constexpr bool kIsHalf<Float16> = true;

template <typename T>
inline constexpr bool kIsE5M2 = false;
template <>
inline constexpr bool kIsE5M2<E5M2> = true;

template <typename T>
inline constexpr int kBytesOf = 2;
template <>
inline constexpr int kBytesOf<Float32> = 4;
template <>
inline constexpr int kBytesOf<Absent> = 0;
template <>
inline constexpr int kBytesOf<E4M3> = 1;
template <>
inline constexpr int kBytesOf<E5M2> = 1;
template <typename T>
inline constexpr bool kIsWide = kBytesOf<T> == 4;

inline constexpr float kLargestFloat = 3.40282347e38f, kLeastFloat = 1.17549435e-38f;
inline constexpr float kLog2E = 1.44269504088896341f;
INLINE float Infinity() { return __uint_as_float(0x7f800000); }

INLINE float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Turns a scale of logits into one for Exp2. It stays finite, since zero may be multiplied by it.
INLINE float ScaleForExp2(float scale) { return fminf(scale * kLog2E, kLargestFloat); }

INLINE float Tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float MinOrNan(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

INLINE float MaxOrNan(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// A pair of FP8 saturates, and fills the low half.
template <typename T>
INLINE uint32_t Pack(float low, float high) {
  uint32_t word;
  if constexpr (kBytesOf<T> == 1) {
    uint16_t pair;
    if constexpr (kIsE5M2<T>) {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    }
    word = pair;
  } else if constexpr (kIsHalf<T>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// What is negative becomes zero.
INLINE uint32_t PackPositiveHalves(float low, float high) {
  uint32_t word;
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

template <typename Fp8>
INLINE uint32_t PackFour(float a, float b, float c, float d) {
  uint32_t word;
  asm("mov.b32 %0, {%1, %2};"
      : "=r"(word)
      : "h"(uint16_t(Pack<Fp8>(a, b))), "h"(uint16_t(Pack<Fp8>(c, d))));
  return word;
}

template <typename T>
INLINE float2 Unpack(uint32_t word) {
  float2 pair;
  if constexpr (kIsHalf<T>) {
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2;"
        " cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(word));
  } else {
    pair = {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  }
  return pair;
}

template <typename T>
INLINE uint32_t Times(uint32_t word, float low, float high) {
  const float2 pair = Unpack<T>(word);
  return Pack<T>(pair.x * low, pair.y * high);
}

// It needs sm_90.
template <typename T>
INLINE uint32_t MultiplyPairs(uint32_t x, uint32_t y) {
  if constexpr (kIsHalf<T>) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  } else {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  }
  return x;
}

template <typename T>
INLINE void Widen(const uint4& word, float (&features)[8]) {
  const uint32_t pairs[] = {word.x, word.y, word.z, word.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = Unpack<T>(pairs[i]);
    features[2 * i] = pair.x, features[2 * i + 1] = pair.y;
  }
}

INLINE uint32_t NearestTf32(uint32_t bits) {
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  bits &= 0xffffe000;  // Only a product would ignore the rest.
#endif
  return bits;
}

// Four bytes as two pairs of float16, which holds each of them exactly, NaN included.
INLINE void ToHalves(E4M3, uint32_t bytes, uint32_t& first, uint32_t& second) {
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      " cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(first), "=r"(second)
      : "r"(bytes));
}

INLINE void ToHalves(E5M2, uint32_t bytes, uint32_t& first, uint32_t& second) {
  first = __byte_perm(bytes, 0, 0x1404), second = __byte_perm(bytes, 0, 0x3424);
}

}  // namespace jax_fattn
