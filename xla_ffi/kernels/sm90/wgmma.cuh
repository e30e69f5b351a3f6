// A warpgroup's matrix products: 64 rows, a depth of 16, float32 results.
// In a result, warp w has rows 16 w to 16 w + 15, as accumulator.cuh describes.
#pragma once

#include "xla_ffi/kernels/sm90/ptx.cuh"

namespace jax_fattn {

inline constexpr int kRowBytes = 128;

// In a cluster, an address has its block's rank in its high bits. A descriptor has other fields
// there.
INLINE uint32_t WithinBlock(uint32_t address) {
#if HAS_PARTNER
  address %= 1 << 18;
#endif
  return address;
}

// A matrix in shared memory, as panels of 128-byte rows with the 128-byte swizzle.
class SmemDescriptor {
 public:
  INLINE SmemDescriptor(uint32_t address, int panel_bytes)
      : low_(WithinBlock(address) >> 4 | panel_bytes >> 4 << 16), panel_bytes_(panel_bytes) {}

  // The `step`-th 16 columns, for a product that sums along the rows' length.
  INLINE uint64_t Columns(int step) const { return At(step / 4 * panel_bytes_ + step % 4 * 32); }
  // The `step`-th 16 rows, for a product that sums across rows.
  INLINE uint64_t Rows(int step, int panel = 0) const {
    return At(step * 16 * kRowBytes + panel * panel_bytes_);
  }

  // Describes its first panel, and in place of the next, 16 rows at a higher address that every
  // step shares.
  INLINE uint64_t RowsBeside(int step, uint32_t next) const {
    const uint32_t first = (low_ & 0xffff) << 4;
    return SmemDescriptor(first, WithinBlock(next) - first)
        .At(step * 16 * kRowBytes * (1 - (1 << 16)));
  }

 private:
  INLINE uint64_t At(int bytes) const {
    constexpr uint64_t kSwizzle = uint64_t{1} << 62,
                       kEightRows = uint64_t{8 * kRowBytes >> 4} << 32;
    return kSwizzle | kEightRows | (low_ + (bytes >> 4));
  }

  uint32_t low_;
  int panel_bytes_;
};

// Describes 16 columns with no swizzle. Each eight rows have 128 bytes of their first eight
// columns, and then 128 of the others.
INLINE uint64_t UnswizzledStep(uint32_t address) {
  return uint64_t{256 >> 4} << 32 | 128 >> 4 << 16 | WithinBlock(address) >> 4;
}

INLINE void WgmmaFence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void WgmmaCommit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving a use of these registers across this point.
template <int kCount>
INLINE void Pin(float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

template <int kCount>
INLINE void Pin(int (&values)[kCount]) {
#pragma unroll
  for (int& value : values) asm volatile("" : "+r"(value)::"memory");
}

template <int kPending, typename... Results>
INLINE void WgmmaWait(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (Pin(results), ...);
}

// Call this after a loop that multiplies a fragment from before it. It is a use that never runs.
// Without one, ptxas 13.0 may give those registers to a later product in that loop.
INLINE void UseAfterLoop(const uint32_t (&fragment)[4]) {
  asm volatile(
      "{ .reg .pred p; .reg .u32 y; mov.u32 y, %%ctaid.y; setp.ne.u32 p, y, 0;"
      " @p st.shared.v4.b32 [y], {%0, %1, %2, %3}; }" ::"r"(fragment[0]),
      "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3]));
}

// How operands in shared memory are summed over: a times b transposed from Columns, or a transposed
// times b from Rows, or a from Columns times b from Rows. A fragment in registers is never
// transposed.
enum Summed { kByColumns, kByRows, kColumnsByRows };

// The instruction names every register of its result, so each width needs a text of its own.
// clang-format off
#define UP_TO_16(F, AND) F(0, 1, 2, 3, 4, 5, 6, 7)
#define UP_TO_32(F, AND) UP_TO_16(F, AND) AND() F(8, 9, 10, 11, 12, 13, 14, 15)
#define UP_TO_48(F, AND) UP_TO_32(F, AND) AND() F(16, 17, 18, 19, 20, 21, 22, 23)
#define UP_TO_64(F, AND) UP_TO_48(F, AND) AND() F(24, 25, 26, 27, 28, 29, 30, 31)
#define UP_TO_80(F, AND) UP_TO_64(F, AND) AND() F(32, 33, 34, 35, 36, 37, 38, 39)
#define UP_TO_96(F, AND) UP_TO_80(F, AND) AND() F(40, 41, 42, 43, 44, 45, 46, 47)
#define UP_TO_112(F, AND) UP_TO_96(F, AND) AND() F(48, 49, 50, 51, 52, 53, 54, 55)
#define UP_TO_128(F, AND) UP_TO_112(F, AND) AND() F(56, 57, 58, 59, 60, 61, 62, 63)
#define UP_TO_144(F, AND) UP_TO_128(F, AND) AND() F(64, 65, 66, 67, 68, 69, 70, 71)
#define UP_TO_160(F, AND) UP_TO_144(F, AND) AND() F(72, 73, 74, 75, 76, 77, 78, 79)
#define UP_TO_176(F, AND) UP_TO_160(F, AND) AND() F(80, 81, 82, 83, 84, 85, 86, 87)
#define UP_TO_192(F, AND) UP_TO_176(F, AND) AND() F(88, 89, 90, 91, 92, 93, 94, 95)
#define UP_TO_208(F, AND) UP_TO_192(F, AND) AND() F(96, 97, 98, 99, 100, 101, 102, 103)
#define UP_TO_224(F, AND) UP_TO_208(F, AND) AND() F(104, 105, 106, 107, 108, 109, 110, 111)
#define UP_TO_240(F, AND) UP_TO_224(F, AND) AND() F(112, 113, 114, 115, 116, 117, 118, 119)
#define UP_TO_256(F, AND) UP_TO_240(F, AND) AND() F(120, 121, 122, 123, 124, 125, 126, 127)
#define UP_TO_72(F, AND) UP_TO_64(F, AND) AND() F##_HALF(32, 33, 34, 35)
#define NAME_8_HALF(a, b, c, d) "%" #a ", %" #b ", %" #c ", %" #d
#define BIND_8_HALF(i, ...) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define NAME_8(a, b, c, d, e, f, g, h) "%" #a ", %" #b ", %" #c ", %" #d ", %" #e ", %" #f ", %" #g ", %" #h
#define BIND_8(i, ...) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define COMMA() ,
#define QUOTED_COMMA() ", "
#define TYPED_WGMMA(types, width, adds, rest, ...)                                        \
  asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %" #adds ", 0;"                      \
               " wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." types               \
               " {" UP_TO_##width(NAME_8, QUOTED_COMMA) "}, " rest "; }"                  \
               : UP_TO_##width(BIND_8, COMMA) : __VA_ARGS__)
#define WGMMA(...)                                                                        \
  if constexpr (kIsHalf<T>) TYPED_WGMMA("f16.f16", __VA_ARGS__);                          \
  else TYPED_WGMMA("bf16.bf16", __VA_ARGS__)

// Adds a product to `d`, or sets it.
#define PRODUCTS(width, n0, n1, n2, n3, n4, n5, n6)                                       \
  template <typename T, Summed kSummed>                                                   \
  INLINE void Wgmma(float (&d)[width / 2], uint64_t a, uint64_t b, bool adds = true) { \
    WGMMA(width, n0, "%" #n1 ", %" #n2 ", adds, 1, 1, %" #n3 ", %" #n4,                   \
          "r"(int{adds}), "l"(a), "l"(b), "n"(int{kSummed == kByRows}),                   \
          "n"(int{kSummed != kByColumns}));                                               \
  }                                                                                       \
  template <typename T, Summed kSummed>                                                   \
  INLINE void Wgmma(float (&d)[width / 2], const uint32_t (&a)[4], uint64_t b, bool adds = true) { \
    WGMMA(width, n0, "{%" #n1 ", %" #n2 ", %" #n3 ", %" #n4 "}, %" #n5 ", adds, 1, 1, %" #n6,         \
          "r"(int{adds}), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kSummed}));     \
  }
PRODUCTS(16, 8, 9, 10, 11, 12, 13, 14)
PRODUCTS(32, 16, 17, 18, 19, 20, 21, 22)
PRODUCTS(48, 24, 25, 26, 27, 28, 29, 30)
PRODUCTS(64, 32, 33, 34, 35, 36, 37, 38)
PRODUCTS(72, 36, 37, 38, 39, 40, 41, 42)
PRODUCTS(80, 40, 41, 42, 43, 44, 45, 46)
PRODUCTS(96, 48, 49, 50, 51, 52, 53, 54)
PRODUCTS(112, 56, 57, 58, 59, 60, 61, 62)
PRODUCTS(128, 64, 65, 66, 67, 68, 69, 70)
PRODUCTS(144, 72, 73, 74, 75, 76, 77, 78)
PRODUCTS(160, 80, 81, 82, 83, 84, 85, 86)
PRODUCTS(176, 88, 89, 90, 91, 92, 93, 94)
PRODUCTS(192, 96, 97, 98, 99, 100, 101, 102)
PRODUCTS(208, 104, 105, 106, 107, 108, 109, 110)
PRODUCTS(224, 112, 113, 114, 115, 116, 117, 118)
PRODUCTS(240, 120, 121, 122, 123, 124, 125, 126)
PRODUCTS(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

// Sums across the `step`-th 16 rows of `b`. A wide result takes two instructions, since each must
// fit the registers that a thread was launched with.
template <typename T, int kCount>
INLINE void WgmmaByRows(float (&d)[kCount], const uint32_t (&a)[4], const SmemDescriptor& b,
                        int step, bool adds = true) {
  if constexpr (kCount <= 96) {
    Wgmma<T, kByRows>(d, a, b.Rows(step), adds);
  } else {
    Wgmma<T, kByRows>(*reinterpret_cast<float (*)[64]>(d), a, b.Rows(step), adds);
    Wgmma<T, kByRows>(*reinterpret_cast<float (*)[kCount - 64]>(d + 64), a,
                      b.Rows(step, /*panel=*/2), adds);
  }
}

// Of records of eight bfloat16, this sets d[i][j] to twice the dot product of a[i % 8] and b[j].
INLINE void SetFromRecords(float (&d)[32], uint32_t a, uint32_t b) {
  Wgmma<BFloat16, kByColumns>(d, uint64_t{WithinBlock(a) >> 4},
                              uint64_t{8} << 32 | WithinBlock(b) >> 4, /*adds=*/false);
}

}  // namespace jax_fattn
