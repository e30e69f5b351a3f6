// Widens FP8 exactly, with no instruction that knows it.
#pragma once

#include "xla_ffi/kernels/common/floats.cuh"

namespace jax_fattn::portable::decode {

template <typename T>
inline constexpr int kMantissaBits = kIsHalf<T> ? 10 : 7;
template <>
inline constexpr int kMantissaBits<E4M3> = 3;
template <>
inline constexpr int kMantissaBits<E5M2> = 2;

template <typename T>
inline constexpr int kExponentBias = (1 << (8 * kBytesOf<T> - 2 - kMantissaBits<T>)) - 1;

// Gives two of four bytes as a pair of T. Their bits move into place, and a product with a power of
// two mends the exponent, subnormals included.
template <typename T, typename Narrow, int kLow, int kHigh>
INLINE uint32_t WidenPair(uint32_t bytes) {
  constexpr int kShift = kMantissaBits<T> - kMantissaBits<Narrow>;
  if constexpr (kShift == 8) return __byte_perm(bytes, 0, 0x0404 | kLow << 4 | kHigh << 12);
  constexpr uint32_t kBoth = 0x10001;
  constexpr uint32_t kPower = (2 * kExponentBias<T> - kExponentBias<Narrow>) << kMantissaBits<T>;
  constexpr uint32_t kLeastNan = (kMantissaBits<Narrow> == 3 ? 0x7f : 0x7c) << kShift;
  uint32_t pair, nans;
  // Each byte gets its sign in the byte above it.
  asm("prmt.b32 %0, %1, 0, %2;"
      : "=r"(pair)
      : "r"(bytes), "n"(0x8080 | 0x11 * kLow | 0x1100 * kHigh));
  pair = pair << kShift & (0x8000 | 0x7f << kShift) * kBoth;
  // All ones are NaN in both types, and an infinity becomes that too.
  asm("{ .reg .b32 size; abs.f16x2 size, %1; set.ge.u32.f16x2 %0, size, %2; }"
      : "=r"(nans)
      : "r"(pair), "r"(kLeastNan * kBoth));
  if constexpr (kIsHalf<T>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(kPower * kBoth), "r"(nans));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(kPower * kBoth), "r"(nans));
  }
  return pair;
}

}  // namespace jax_fattn::portable::decode
