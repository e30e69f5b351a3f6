// A warp's matrix products, and plain asynchronous copies. Every GPU from sm80 on has both.
#pragma once

#include "xla_ffi/kernels/common/memory.cuh"

namespace jax_fattn {

// Adds 16 rows by 8 columns, summed over 32 bytes. Of a float32 it reads the bits of a TF32.
template <typename T>
INLINE void MmaSync(float* d, const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#define MMA(shape, type)                                                     \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kIsWide<T>) {
    MMA("m16n8k8", "tf32");
  } else if constexpr (kIsHalf<T>) {
    MMA("m16n8k16", "f16");
  } else {
    MMA("m16n8k16", "bf16");
  }
#undef MMA
}

// Copies, or writes zeros, without any read.
template <int kBytes>
INLINE void CpAsyncIf(bool exists, uint32_t shared, const void* global) {
#define COPY(cache)                                                              \
  asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async." cache \
               ".shared.global [%0], [%1], %3, absent; }" ::"r"(shared),         \
               "l"(global), "r"(int{exists}), "n"(kBytes)                        \
               : "memory")
  if constexpr (kBytes == 16) {
    COPY("cg");
  } else {
    COPY("ca");
  }
#undef COPY
}

// How L2 is to treat what is read: as usual, or as the first to go.
INLINE uint64_t CachePolicy(bool is_read_once) {
  uint64_t usual, once;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(usual));
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(once));
  return is_read_once ? once : usual;
}

// 16 bytes, or zeros without any read.
INLINE void CpAsyncWord(uint32_t shared, const void* global, bool exists, uint64_t policy) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
      " cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, absent, %3; }" ::"r"(
          shared),
      "l"(global), "r"(int{exists}), "l"(policy)
      : "memory");
}

INLINE void CpAsyncCommit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest kPending groups.
template <int kPending = 0>
INLINE void CpAsyncWait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace jax_fattn
