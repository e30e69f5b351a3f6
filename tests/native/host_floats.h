// kernels/common/floats.cuh for the host, and the arithmetic of the stand-ins.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

#include "xla_ffi/kernels/common/type.h"

namespace jax_fattn {

template <typename To, typename From>
To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

using Float16 = _Float16;
struct BFloat16 {};
struct LowHalf {
  float x;
};

inline float Infinity() { return INFINITY; }

// These two know only the low half of a word.
template <typename T>
uint16_t Pack(float x, float) {
  if (std::is_same_v<T, Float16>) return BitCast<uint16_t>(static_cast<Float16>(x));
  const auto bits = BitCast<uint32_t>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <typename T>
LowHalf Unpack(uint16_t bits) {
  if (std::is_same_v<T, Float16>) return {static_cast<float>(BitCast<Float16>(bits))};
  return {BitCast<float>(uint32_t{bits} << 16)};
}

using Floats = std::vector<float>;

inline float FromFp8(uint8_t bits, Type type) {
  if (type == Type::kE5M2) return BitCast<Float16>(uint16_t(bits << 8));
  if (bits % 128 == 127) return NAN;
  return 256 * float(BitCast<Float16>(uint16_t(bits / 128 << 15 | bits % 128 << 7)));
}

// It saturates, and takes the even one of two that are as near.
inline uint8_t ToFp8(float x, Type type) {
  if (x != x) return 0x7f;
  const uint8_t largest = type == Type::kE5M2 ? 0x7b : 0x7e;
  uint8_t bits = 0;
  for (; bits < largest; ++bits) {
    const float middle = (FromFp8(bits, type) + FromFp8(bits + 1, type)) / 2;
    if (std::abs(x) < middle || (std::abs(x) == middle && bits % 2 == 0)) break;
  }
  return bits | std::signbit(x) << 7;
}

inline float Load(const void* data, int64_t index, Type type) {
  if (IsFp8(type)) return FromFp8(static_cast<const uint8_t*>(data)[index], type);
  if (type == Type::kF32) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return (type == Type::kF16 ? Unpack<Float16>(bits) : Unpack<BFloat16>(bits)).x;
}

inline Floats LoadVector(const void* data, int64_t first, int64_t size, Type type) {
  Floats x(size);
  for (int64_t d = 0; d < size; ++d) x[d] = Load(data, first + d, type);
  return x;
}

inline void Store(void* data, int64_t index, Type type, float value) {
  if (IsFp8(type)) return void(static_cast<uint8_t*>(data)[index] = ToFp8(value, type));
  if (type == Type::kF32) return void(static_cast<float*>(data)[index] = value);
  static_cast<uint16_t*>(data)[index] =
      type == Type::kF16 ? Pack<Float16>(value, 0) : Pack<BFloat16>(value, 0);
}

inline float Dot(const Floats& a, const Floats& b) {
  float sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
  return sum;
}

inline void AddScaled(Floats& total, float factor, const Floats& x) {
  for (size_t i = 0; i < x.size(); ++i) total[i] += factor * x[i];
}

}  // namespace jax_fattn
