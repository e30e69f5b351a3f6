// Hopper's PTX for a cluster of two blocks. Addresses are given as those of the same place in the
// own block's shared memory.
#pragma once

#include "xla_ffi/kernels/sm90/ptx.cuh"

namespace jax_fattn {

INLINE uint32_t InPartner(uint32_t shared) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(shared) : "r"(blockIdx.x % 2 ^ 1));
  return shared;
}

// It opens when every thread of both blocks has come, or has ended.
INLINE void ClusterSync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The warp arrives once.
INLINE void ArriveAtPartner(Mbarrier barrier) {
  __syncwarp();
  asm volatile(
      "{ .reg .pred first; setp.eq.u32 first, %1, 0;"
      " @first mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(InPartner(barrier.address())),
      "r"(Lane())
      : "memory");
}

// These count their bytes at the partner's barrier once they have landed.
INLINE void StoreToPartner(uint32_t shared, int x, Mbarrier done) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          InPartner(shared)),
      "r"(x), "r"(InPartner(done.address()))
      : "memory");
}

INLINE void StoreToPartner(uint32_t shared, float4 x, Mbarrier done) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(InPartner(shared)),
      "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w), "r"(InPartner(done.address()))
      : "memory");
}

}  // namespace jax_fattn
