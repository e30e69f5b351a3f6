// Integer types and arithmetic for the host and the device. NVRTC has no standard headers.
#pragma once

#ifdef __CUDACC_RTC__
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
#define NOT_UNROLLED _Pragma("unroll 1")
#define UNROLLED _Pragma("unroll")
#else
#include <cstdint>
#define NOT_UNROLLED
#define UNROLLED
#endif

#define INLINE __device__ __forceinline__

namespace jax_fattn {

inline constexpr int kLargestInt = 0x7fffffff;

constexpr int64_t Clamp(int64_t value, int64_t low, int64_t high) {
  return value < low ? low : value > high ? high : value;
}

template <typename Integer>
constexpr Integer CeilDiv(Integer a, Integer b) {
  return (a + b - 1) / b;
}

// Divides numbers below 2^31 by a multiplication, where a division takes twenty instructions.
struct Divisor {
  uint32_t value, multiplier, shift;

  static constexpr Divisor Of(uint32_t value) {
    uint32_t shift = 31;
    while (uint64_t{1} << (shift - 31) < value) ++shift;
    return {value, uint32_t(CeilDiv<uint64_t>(uint64_t{1} << shift, value)), shift};
  }

  constexpr int Quotient(uint32_t x) const { return uint64_t{x} * multiplier >> shift; }
  constexpr int Remainder(uint32_t x) const { return x - Quotient(x) * value; }
  constexpr int RoundedUp(uint32_t x) const { return Quotient(x + value - 1); }
};

}  // namespace jax_fattn
