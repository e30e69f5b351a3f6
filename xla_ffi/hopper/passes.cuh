// The passes over the queries before and after the main kernel. Both are bound by memory.
#ifndef XLA_FFI_HOPPER_PASSES_CUH_
#define XLA_FFI_HOPPER_PASSES_CUH_

#include "xla_ffi/hopper/ptx.cuh"

namespace jax_fattn::hopper {

// A thread's eight features of one token, in kPassHeads heads.
template <int kHeadSize>
struct Share {
  static constexpr int kLanes = kHeadSize / 8;

  INLINE Share(const Params& p, int block) : heads(p.kv_heads * p.group), q_len(p.q_len) {
    const int head_blocks = CeilDiv(heads, kPassHeads);
    const int token_blocks = CeilDiv(q_len, PassTokens(kHeadSize));
    first_head = block % head_blocks * kPassHeads;
    token = block / head_blocks % token_blocks * PassTokens(kHeadSize) + threadIdx.x / kLanes;
    row = block / head_blocks / token_blocks;
    length = p.sequences.spans.data ? q_len : p.sequences.Get(row, 0, kQuerySide).length;
  }

  INLINE bool Has(int i) const { return token < q_len && first_head + i < heads; }
  // The main kernel leaves the padding of a dense row alone.
  INLINE bool Uses(int i) const { return Has(i) && token < length; }
  INLINE int64_t TokensFirst(int i) const { return (row * q_len + token) * heads + first_head + i; }
  INLINE int64_t HeadsFirst(int i) const { return (row * heads + first_head + i) * q_len + token; }
  // In units of eight features.
  INLINE int64_t Vector(int i) const { return TokensFirst(i) * kLanes + lane; }

  // The chunk that this thread shares with a neighbour.
  INLINE float* Chunk(const Params& p, int i) const {
    const int64_t chunk = (row * heads + first_head + i) * (kHeadSize / kChunkWidth) + lane / 2;
    return p.dquery_sum + (chunk * q_len + token) * kChunkWidth;
  }

  const int heads, q_len, lane = threadIdx.x % kLanes;
  int64_t row;
  int token, first_head, length;
};

template <typename T>
INLINE float Dot(const uint4& a, const uint4& b) {
  const auto pair = [](uint32_t x, uint32_t y) {
    const float2 u = Unpack<T>(x), v = Unpack<T>(y);
    return u.x * v.x + u.y * v.y;
  };
  return pair(a.x, b.x) + pair(a.y, b.y) + pair(a.z, b.z) + pair(a.w, b.w);
}

INLINE void Split(float x, uint16_t* terms) {
#pragma unroll
  for (int i = 0; i < kTermsPerOffset; ++i) {
    const __nv_bfloat16 term = __float2bfloat16_rz(x);
    terms[i] = __bfloat16_as_ushort(term), x -= __bfloat162float(term);
  }
}

// Computes the offsets, and zeroes the sum of dquery.
template <typename T, int kHeadSize>
INLINE void PrepareQueries(const Params& p, int block) {
  const Share<kHeadSize> share(p, block);
  uint4 out[kPassHeads] = {}, dout[kPassHeads] = {};
  float residual[kPassHeads] = {};
#pragma unroll
  for (int i = 0; i < kPassHeads; ++i) {
    if (!share.Uses(i)) continue;
    out[i] = __ldcs(static_cast<const uint4*>(p.out) + share.Vector(i));
    dout[i] = __ldg(static_cast<const uint4*>(p.dout) + share.Vector(i));
    residual[i] =
        __ldg(p.residual + (p.sequences.spans.data ? share.TokensFirst(i) : share.HeadsFirst(i)));
  }
#pragma unroll
  for (int i = 0; i < kPassHeads; ++i) {
    float delta = Dot<T>(out[i], dout[i]);
#pragma unroll
    for (int bit = 1; bit < share.kLanes; bit *= 2) delta += __shfl_xor_sync(~0u, delta, bit);
    if (!share.Uses(i)) continue;
    float4* sum = reinterpret_cast<float4*>(share.Chunk(p, i)) + share.lane % 2;
    sum[0] = sum[2] = float4{};
    if (share.lane != 0) continue;
    Offsets offsets = {};
    Split(-residual[i] / p.scale, offsets.terms + kResidual * kTermsPerOffset);
    Split(-delta, offsets.terms + kDelta * kTermsPerOffset);
    p.offsets[share.HeadsFirst(i)] = offsets;
  }
}

// Scales the sum of dquery, puts its features in order and narrows it.
template <typename T, int kHeadSize>
INLINE void FinishQueries(const Params& p, int block) {
  const Share<kHeadSize> share(p, block);
  const bool is_odd = share.lane % 2;
  float4 sums[kPassHeads][2] = {};
#pragma unroll
  for (int i = 0; i < kPassHeads; ++i) {
    if (!share.Uses(i)) continue;
    const float4* chunk = reinterpret_cast<const float4*>(share.Chunk(p, i)) + is_odd;
    sums[i][0] = __ldcs(chunk), sums[i][1] = __ldcs(chunk + 2);
  }
#pragma unroll
  for (int i = 0; i < kPassHeads; ++i) {
    // Quarter c of a chunk holds the c-th pair of its first eight features, and of its last eight.
    uint32_t words[4];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float4 x = sums[i][j];
      const uint32_t first = Pack<T>(x.x * p.scale, x.y * p.scale),
                     last = Pack<T>(x.z * p.scale, x.w * p.scale);
      const uint32_t got = __shfl_xor_sync(~0u, is_odd ? first : last, 1);
      words[2 * j] = is_odd ? got : first, words[2 * j + 1] = is_odd ? last : got;
    }
    if (share.Has(i))
      static_cast<uint4*>(p.dquery)[share.Vector(i)] = {words[0], words[1], words[2], words[3]};
  }
}

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_HOPPER_PASSES_CUH_
