// A warpgroup's matrix products: 64 rows, a depth of 16, float32 results.
//
// In a result, warp w has rows 16 w to 16 w + 15. Element i of a lane is in row
// lane / 4 + 8 (i / 2 % 2) of those, and in column 8 (i / 4) + 2 (lane % 4) + i % 2.
#ifndef XLA_FFI_KERNELS_COMMON_WGMMA_CUH_
#define XLA_FFI_KERNELS_COMMON_WGMMA_CUH_

#include "xla_ffi/kernels/common/ptx.cuh"

namespace jax_fattn {

inline constexpr int kRowBytes = 128;

// A matrix in shared memory, as panels of 128-byte rows with the 128-byte swizzle.
class Operand {
 public:
  INLINE Operand(uint32_t address, int panel_bytes)
      : low_(address >> 4 | panel_bytes >> 4 << 16), panel_bytes_(panel_bytes) {}

  // The `step`-th 16 columns, for a product that sums along the rows' length.
  INLINE uint64_t Columns(int step) const { return At(step / 4 * panel_bytes_ + step % 4 * 32); }
  // The `step`-th 16 rows, for a product that sums across rows.
  INLINE uint64_t Rows(int step) const { return At(step * 16 * kRowBytes); }

 private:
  INLINE uint64_t At(int bytes) const {
    constexpr uint64_t kSwizzle = uint64_t{1} << 62,
                       kEightRows = uint64_t{8 * kRowBytes >> 4} << 32;
    return kSwizzle | kEightRows | (low_ + (bytes >> 4));
  }

  uint32_t low_;
  int panel_bytes_;
};

INLINE void BeginProducts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void CommitProducts() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving a use of these registers across this point.
template <int kCount>
INLINE void Pin(float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

template <int kPending, typename... Results>
INLINE void WaitForProducts(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (Pin(results), ...);
}

// clang-format off
#define BIND_8(c, d, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define BIND_32(c, d, i) BIND_8(c, d, i), BIND_8(c, d, i + 8), BIND_8(c, d, i + 16), BIND_8(c, d, i + 24)
#define FIRST_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
                 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NEXT_32 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
                "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(shape, ...)                                                           \
  if constexpr (kIsHalf<T>) {                                                       \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " __VA_ARGS__);   \
  } else {                                                                          \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " __VA_ARGS__); \
  }

// Sets or adds to `d`: a times b transposed from Columns, or a transposed times b from Rows.
template <typename T, bool kFromRows>
INLINE void Multiply(float (&d)[32], uint64_t a, uint64_t b, bool is_first) {
  if (is_first) {
    WGMMA("m64n64k16", "{" FIRST_32 "}, %32, %33, 0, 1, 1, %34, %34;"
          : BIND_32("=f", d, 0) : "l"(a), "l"(b), "n"(int{kFromRows}))
  } else {
    WGMMA("m64n64k16", "{" FIRST_32 "}, %32, %33, 1, 1, 1, %34, %34;"
          : BIND_32("+f", d, 0) : "l"(a), "l"(b), "n"(int{kFromRows}))
  }
}

// Adds to `d` a fragment in registers times b from Rows, or times b transposed from Columns.
template <typename T, bool kFromRows = true>
INLINE void Accumulate(float (&d)[32], const uint32_t (&a)[4], uint64_t b) {
  WGMMA("m64n64k16", "{" FIRST_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, %37;"
        : BIND_32("+f", d, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kFromRows}))
}

template <typename T>
INLINE void Accumulate(float (&d)[64], const uint32_t (&a)[4], uint64_t b) {
  WGMMA("m64n128k16", "{" FIRST_32 ", " NEXT_32 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
        : BIND_32("+f", d, 0), BIND_32("+f", d, 32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
}

// For records of eight bfloat16: sets d[i][j] to twice the dot product of a[i % 8] and b[j].
INLINE void SetFromRecords(float (&d)[32], uint32_t a, uint32_t b) {
  using T = BFloat16;
  const uint64_t rows = a >> 4, columns = uint64_t{8} << 32 | b >> 4;
  WGMMA("m64n64k16", "{" FIRST_32 "}, %32, %33, 0, 1, 1, 0, 0;" : BIND_32("=f", d, 0) : "l"(rows), "l"(columns))
}
// clang-format on

}  // namespace jax_fattn

#endif  // XLA_FFI_KERNELS_COMMON_WGMMA_CUH_
