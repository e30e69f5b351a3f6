// CUDA's conversions between float and the 16-bit types, for the host. Values are their bits.
#ifndef TESTS_NATIVE_HOST_FLOATS_H_
#define TESTS_NATIVE_HOST_FLOATS_H_

#include <cstdint>
#include <cstring>

template <typename To, typename From>
To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

inline float __half2float(uint16_t bits) { return BitCast<_Float16>(bits); }
inline uint16_t __float2half(float x) { return BitCast<uint16_t>(static_cast<_Float16>(x)); }
inline float __bfloat162float(uint16_t bits) { return BitCast<float>(uint32_t{bits} << 16); }
inline uint16_t __float2bfloat16(float x) {
  const auto bits = BitCast<uint32_t>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#define __ushort_as_half
#define __half_as_ushort
#define __ushort_as_bfloat16
#define __bfloat16_as_ushort

#endif  // TESTS_NATIVE_HOST_FLOATS_H_
