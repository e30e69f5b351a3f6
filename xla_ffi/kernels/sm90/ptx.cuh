// Hopper's PTX: mbarriers, the TMA and register counts.
#pragma once

#include "xla_ffi/kernels/common/mma.cuh"
#include "xla_ffi/kernels/common/order.cuh"
#include "xla_ffi/kernels/sm90/tensor_map.h"

namespace jax_fattn {

// Reads a field of the struct at a shared address. NVRTC has no offsetof before CUDA 13.5.
#define OFFSET_OF(Struct, field) uint32_t(__INTADDR__(&((Struct*)0)->field))
#define READ_FIELD(Struct, field, address) \
  ReadWordsAsWarp<decltype(((Struct*)0)->field)>((address) + OFFSET_OF(Struct, field))

INLINE bool ElectSync() {
  uint32_t is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected;
}

// This loop never repeats. ptxas hoists nothing past it, where it would else hoist until it spills.
INLINE void EndBasicBlock() {
  asm volatile(
      "{ .reg .pred p; .reg .u32 x; again: mov.u32 x, %smid; setp.eq.u32 p, x, 0xffffffff; "
      "@p bra again; }");
}

template <int kCount>
INLINE void SetMaxNRegDec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
INLINE void SetMaxNRegInc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Makes this thread's writes to shared memory visible to the tensor cores and the copy engine.
INLINE void FenceProxyAsync() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Call this before a stage that this thread has just read is freed for the copy engine. An arrival
// alone does not wait for loads whose results are still unused.
INLINE void FinishLoads() { FenceProxyAsync(); }

// An mbarrier, by its address.
class Mbarrier {
 public:
  INLINE explicit Mbarrier(uint32_t address) : address_(address) {}

  INLINE void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  // One of each kLanes arrives. racecheck needs that of every lane that has stored words of its
  // own.
  template <int kLanes = 32>
  INLINE void ArriveAsWarp(bool condition = true) {
    __syncwarp();
    asm volatile(
        "{ .reg .pred first; setp.eq.u32 first, %1, 0;"
        " @first mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(address()),
        "r"(!condition     ? 1
            : kLanes == 32 ? Lane()
                           : Lane() % kLanes)
        : "memory");
  }

  INLINE void ArriveExpectTx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Counts as this thread's arrival, once all that it has asked of CpAsyncWord has landed.
  INLINE void ArriveAfterCpAsync() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  INLINE void Wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 10000000;\n"
        "@!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  // Does not wait, so other work can hide the time that the answer takes.
  INLINE bool HasPassed(uint32_t parity) const {
    uint32_t has_passed;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;"
        " selp.u32 %0, 1, 0, done; }"
        : "=r"(has_passed)
        : "r"(address()), "r"(parity)
        : "memory");
    return has_passed;
  }

  INLINE uint32_t address() const { return address_; }

 private:
  uint32_t address_;
};

INLINE void Prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Tokens past `count` read as zeros.
INLINE void TmaLoadPanel(uint32_t panel, const TensorMap& map, int feature, int head, int first,
                         int count, Mbarrier done) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(panel),
      "l"(&map), "r"(feature), "r"(head), "r"(kClippedTokens - count), "r"(first + count),
      "r"(kClippedTokens), "r"(done.address())
      : "memory");
}

// The same, with a CachePolicy.
INLINE void TmaLoadPanel(uint32_t panel, const TensorMap& map, int feature, int head, int first,
                         int count, Mbarrier done, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(panel),
      "l"(&map), "r"(feature), "r"(head), "r"(kClippedTokens - count), "r"(first + count),
      "r"(kClippedTokens), "r"(done.address()), "l"(policy)
      : "memory");
}

// Prefetches into L2.
INLINE void TmaPrefetchPanel(const TensorMap& map, int feature, int head, int first, int count) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               "r"(feature), "r"(head), "r"(kClippedTokens - count), "r"(first + count),
               "r"(kClippedTokens));
}

// Loads a tile of a mask or a bias. What lies past its end reads as zeros.
INLINE void TmaLoadMatrix(uint32_t shared, const TensorMap& map, int key, int line, int matrix,
                          Mbarrier done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared),
      "l"(&map), "r"(key), "r"(line), "r"(matrix), "r"(done.address())
      : "memory");
}

INLINE void BulkLoad(uint32_t shared, const void* global, int bytes, Mbarrier done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared),
      "l"(global), "r"(bytes), "r"(done.address())
      : "memory");
}

INLINE void CpAsyncThroughL1If(bool condition, uint32_t shared, const uint32_t* global) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p cp.async.ca.shared.global [%1], [%2], 4; }" ::"r"(
          uint32_t{condition}),
      "r"(shared), "l"(global));
}

INLINE void CpAsyncWaitAll() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A counter that orders the writes of different blocks. The increment lands after every write that
// this thread has waited for.
INLINE void Increment(int32_t* global) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(global) : "memory");
}

INLINE int Acquire(const int32_t* global) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(global) : "memory");
  return value;
}

// Prefetches into L2.
INLINE void BulkPrefetch(const void* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

INLINE void RedAdd4(float4* global, float a, float b, float c, float d) {
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(global), "f"(a),
               "f"(b), "f"(c), "f"(d)
               : "memory");
}

// Stores a 16 x 16 fragment. Each lane gives the address of one row of one 8 x 8 quarter.
INLINE void Stmatrix(uint32_t address, const uint32_t (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

}  // namespace jax_fattn
