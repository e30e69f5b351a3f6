// A warpgroup's products of 8-bit factors, which have a depth of 32. Both factors are summed along
// their rows' length. Those of FP8 keep only about 14 bits of a sum.
#pragma once

#include "xla_ffi/kernels/sm90/wgmma.cuh"

namespace jax_fattn {

// clang-format off
#define BIND_8_INTEGERS(i, ...) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3]), "+r"(d[i + 4]), "+r"(d[i + 5]), "+r"(d[i + 6]), "+r"(d[i + 7])
#define BIND_8_INTEGERS_HALF(i, ...) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define UP_TO_136(F, AND) UP_TO_128(F, AND) AND() F##_HALF(64, 65, 66, 67)
#define BYTE_WGMMA(types, BIND, width, adds, rest, ...)                                   \
  asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %" #adds ", 0;"                      \
               " wgmma.mma_async.sync.aligned.m64n" #width "k32." types                   \
               " {" UP_TO_##width(NAME_8, QUOTED_COMMA) "}, " rest "; }"                  \
               : UP_TO_##width(BIND, COMMA) : __VA_ARGS__)
#define FP8_WGMMA(...)                                                                    \
  if constexpr (kIsE5M2<A>) BYTE_WGMMA("f32.e5m2.e5m2", BIND_8, __VA_ARGS__);             \
  else if constexpr (kIsE5M2<B>) BYTE_WGMMA("f32.e4m3.e5m2", BIND_8, __VA_ARGS__);        \
  else BYTE_WGMMA("f32.e4m3.e4m3", BIND_8, __VA_ARGS__)

// Adds a product to `d`, or sets it. Integers are of int8, whatever A and B are.
#define BYTE_PRODUCTS(width, n0, n1, n2, n3, n4, n5)                                      \
  template <typename A, typename B>                                                       \
  INLINE void WgmmaOfBytes(int (&d)[width / 2], uint64_t a, uint64_t b, bool adds) {      \
    BYTE_WGMMA("s32.s8.s8", BIND_8_INTEGERS, width, n0, "%" #n1 ", %" #n2 ", adds",       \
               "r"(int{adds}), "l"(a), "l"(b));                                           \
  }                                                                                       \
  template <typename A, typename B>                                                       \
  INLINE void WgmmaOfBytes(int (&d)[width / 2], const uint32_t (&a)[4], uint64_t b, bool adds) { \
    BYTE_WGMMA("s32.s8.s8", BIND_8_INTEGERS, width, n0,                                   \
               "{%" #n1 ", %" #n2 ", %" #n3 ", %" #n4 "}, %" #n5 ", adds",                \
               "r"(int{adds}), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));       \
  }                                                                                       \
  template <typename A, typename B>                                                       \
  INLINE void WgmmaOfBytes(float (&d)[width / 2], uint64_t a, uint64_t b, bool adds) {    \
    FP8_WGMMA(width, n0, "%" #n1 ", %" #n2 ", adds, 1, 1", "r"(int{adds}), "l"(a), "l"(b)); \
  }                                                                                       \
  template <typename A, typename B>                                                       \
  INLINE void WgmmaOfBytes(float (&d)[width / 2], const uint32_t (&a)[4], uint64_t b, bool adds) { \
    FP8_WGMMA(width, n0, "{%" #n1 ", %" #n2 ", %" #n3 ", %" #n4 "}, %" #n5 ", adds, 1, 1", \
              "r"(int{adds}), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));        \
  }
BYTE_PRODUCTS(64, 32, 33, 34, 35, 36, 37)
BYTE_PRODUCTS(72, 36, 37, 38, 39, 40, 41)
BYTE_PRODUCTS(128, 64, 65, 66, 67, 68, 69)
BYTE_PRODUCTS(136, 68, 69, 70, 71, 72, 73)

// Sets every sum to 32 times the square of a byte, of which there are 128 copies at this address.
INLINE void SetFromUnsignedBytes(int (&d)[64], uint32_t bytes) {
  const uint64_t everywhere = bytes >> 4;
  BYTE_WGMMA("s32.u8.u8", BIND_8_INTEGERS, 128, 64, "%65, %65, adds", "r"(0), "l"(everywhere));
}
// clang-format on

}  // namespace jax_fattn
