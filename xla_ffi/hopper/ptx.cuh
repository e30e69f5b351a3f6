// Hopper's barriers and asynchronous copies, under readable names.
#ifndef XLA_FFI_HOPPER_PTX_CUH_
#define XLA_FFI_HOPPER_PTX_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "xla_ffi/hopper/params.h"
#include "xla_ffi/hopper/warp.cuh"

namespace jax_fattn::hopper {

INLINE uint32_t SharedAddress(const void* pointer) { return __cvta_generic_to_shared(pointer); }

INLINE bool IsElectedLane() {
  uint32_t is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected;
}

template <int kCount>
INLINE void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
INLINE void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Makes this thread's writes to shared memory visible to the tensor cores and the copy engine.
INLINE void PublishToAsyncUnits() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

class Barrier {
 public:
  INLINE void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  INLINE void ArriveAsWarp() {
    __syncwarp();
    if (Lane() == 0) {
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
    }
  }

  INLINE void ArriveExpecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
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

  INLINE uint32_t address() const { return SharedAddress(&state_); }

 private:
  uint64_t state_;
};

// Tokens past the end of the row read as zeros.
INLINE void LoadPanel(void* panel, const TensorMap& map, int feature, int head, int token, int row,
                      Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(SharedAddress(panel)),
      "l"(&map), "r"(feature), "r"(head), "r"(token), "r"(row), "r"(done.address())
      : "memory");
}

INLINE void LoadBytes(void* shared, const void* global, int bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(SharedAddress(shared)),
      "l"(global), "r"(bytes), "r"(done.address())
      : "memory");
}

INLINE void AddFour(float4* global, float a, float b, float c, float d) {
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(global), "f"(a),
               "f"(b), "f"(c), "f"(d)
               : "memory");
}

// Stores a 16 x 16 fragment. Each lane gives the address of one row of one 8 x 8 quarter.
INLINE void StoreFragment(uint32_t address, const uint32_t (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// The reverse.
INLINE void LoadFragment(uint32_t address, uint32_t (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

INLINE float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <typename T>
inline constexpr bool kIsHalf = std::is_same_v<T, __half>;

template <typename T>
INLINE uint32_t Pack(float low, float high) {
  uint32_t word;
  if constexpr (kIsHalf<T>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

template <typename T>
INLINE float2 Unpack(uint32_t word) {
  if constexpr (kIsHalf<T>) return __half22float2(reinterpret_cast<__half2&>(word));
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
}

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_HOPPER_PTX_CUH_
