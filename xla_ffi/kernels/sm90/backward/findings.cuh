// What the first kernel finds among the queries that changes the arithmetic of a whole call.
#pragma once

#include "xla_ffi/kernels/attention/softmax.cuh"
#include "xla_ffi/kernels/sm90/backward/variant.cuh"

namespace jax_fattn::hopper::backward {

struct Findings {
  static constexpr int kMostQuarterings = 7;

  bool has_huge_lses;  // Some lse is too large for the offsets.
  // How often the logits' gradient is divided by four, so that it fits float16.
  int quarterings;

  // `reach` is about the most that an entry of a query's logits' gradient can be.
  INLINE static Findings OfQuery(float lse, float reach) {
    Findings own{fabsf(lse) > kHugeLse && fabsf(lse) < Infinity(), 0};
    for (; kIsHalf<Element> && reach > 1 << 14 && own.quarterings < kMostQuarterings; reach /= 4)
      ++own.quarterings;
    return own;
  }

  // The union of several is that of their bits.
  INLINE uint8_t Bits() const { return has_huge_lses | (1 << quarterings & ~1); }

  INLINE static Findings FromBits(uint32_t bits) {
    return {bool(bits & 1), kIsHalf<Element> ? 31 - __clz(bits | 1) : 0};
  }

  // All threads of the main kernel call this.
  INLINE static Findings OfCall(const Params& p) {
    uint32_t bits = 0;
    for (int i = threadIdx.x; i < p.pass_blocks / 16; i += blockDim.x) {
      const uint4 word = __ldcg(reinterpret_cast<const uint4*>(p.findings) + i);
      bits |= word.x | word.y | word.z | word.w;
    }
    bits |= bits >> 16;
    return FromBits((bits | bits >> 8) & 0xff).OfBlock();
  }

  // It is a barrier too.
  INLINE Findings OfBlock() const {
    Findings all{bool(__syncthreads_or(has_huge_lses)), 0};
    while (kIsHalf<Element> && __syncthreads_or(quarterings > all.quarterings)) ++all.quarterings;
    return all;
  }

  // What the logits' gradient is divided by before it is narrowed, and the inverse.
  INLINE float Headroom() const { return __int_as_float((127 + 2 * quarterings) << 23); }
  INLINE float Shrinking() const { return __int_as_float((127 - 2 * quarterings) << 23); }
};

}  // namespace jax_fattn::hopper::backward
