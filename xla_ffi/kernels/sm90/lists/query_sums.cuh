// The float32 sums of dquery, for lists of blocks whose chunks fit L2.
//
// A cache line has 16 features of two neighbouring vectors, so that a warp's additions fill whole
// lines. The features are in the order of key_sums.cuh.
#pragma once

#include "xla_ffi/kernels/sm90/lists/key_sums.cuh"

namespace jax_fattn::hopper::lists {

inline constexpr int kQueryChunks = CeilDiv(kHeadSize, 16);

INLINE float* QuerySumOf(const Params& p, uint32_t vector) {
  return p.query_sums + uint64_t{vector / 2} * (32 * kQueryChunks) + vector % 2 * 16;
}

INLINE void AddToQuerySum(const Params& p, const float (&dquery)[kPanelWidth / 2], int second,
                          int panel, uint32_t vector) {
  float4* const first = reinterpret_cast<float4*>(QuerySumOf(p, vector)) + Lane() % 4;
#pragma unroll
  for (int i = 0; i < 4 && 4 * panel + i < kQueryChunks; ++i) {
    const float* x = dquery + 8 * i + 2 * second;
    RedAdd4(first + 8 * (4 * panel + i), x[0], x[1], x[4], x[5]);
  }
}

// A thread has half a line. The launch has all the pairs.
INLINE void FinishQueries(const Params& p) {
  const int64_t thread = int64_t{blockIdx.x} * kPassThreads + threadIdx.x;
  const uint32_t vector = thread / (2 * kQueryChunks) * 2 + thread % 2;
  const uint32_t kv_heads = p.kv_heads.value, list = vector / GROUP;
  const uint32_t pair = list / kv_heads / p.q_len * kv_heads + list % kv_heads;
  if (pair >= p.pairs) return;
  FinishChunk(p.query_sums + 16 * thread, LastFactor(p, pair), p.dquery, vector, kHeadSize,
              thread / 2 % kQueryChunks * 16);
}

}  // namespace jax_fattn::hopper::lists
