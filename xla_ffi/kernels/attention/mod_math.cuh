// What the source of a user's function calls, beside CUDA's own functions.
#pragma once

#include "xla_ffi/kernels/attention/config.cuh"
#include "xla_ffi/kernels/attention/mod_integers.h"

namespace jax_fattn::mod {

// As in XLA, NaN wins.
INLINE float Greater(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
INLINE float Lesser(float a, float b) { return MinOrNan(a, b); }

template <typename T>
INLINE float Rounded(float x) {
  return Unpack<T>(Pack<T>(x, x)).x;
}

// In 16 bits these take one or two instructions.
INLINE float QuickExp(float x) { return kIsWide<Element> ? expf(x) : Exp2(x * kLog2E); }
INLINE float QuickLog(float x) { return kIsWide<Element> ? logf(x) : __logf(x); }
INLINE float QuickLog1p(float x) {
  if (kIsWide<Element>) return log1pf(x);
  return fabsf(x) < 0.01f ? x * fmaf(x, -0.5f, 1) : __logf(1 + x);
}
INLINE float QuickTanh(float x) { return kIsWide<Element> ? tanhf(x) : Tanh(x); }
INLINE float Reciprocal(float x) {
  asm("rcp.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// The compiler reads each address once, however often it is asked.
template <int kWords>
INLINE uint32_t WordOf(const uint32_t* aligned, int index) {
  uint32_t x[4];
  const uint32_t* const first = aligned + (index - index % kWords);
  if constexpr (kWords == 1) asm("ld.global.nc.b32 %0, [%1];" : "=r"(x[0]) : "l"(first));
  if constexpr (kWords == 2)
    asm("ld.global.nc.v2.b32 {%0, %1}, [%2];" : "=r"(x[0]), "=r"(x[1]) : "l"(first));
  if constexpr (kWords == 4) {
    asm("ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];"
        : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
        : "l"(first));
  }
  return x[index % kWords];
}

}  // namespace jax_fattn::mod
