// The passes over the queries before and after the main kernel. Both are bound by memory.
#ifndef XLA_FFI_KERNELS_SM90_BACKWARD_PASSES_CUH_
#define XLA_FFI_KERNELS_SM90_BACKWARD_PASSES_CUH_

#include "xla_ffi/kernels/sm90/backward/query_sum.cuh"

namespace jax_fattn::hopper {

// A thread's eight features of one token, in kPassHeads heads. Both tokens of a pair are in one
// warp.
template <int kHeadSize>
struct Share {
  static constexpr int kLanes = kHeadSize / 8;

  INLINE Share(const Params& p, int block) : heads(p.kv_heads * p.group), q_len(p.q_len) {
    const int head_blocks = CeilDiv(heads, kPassHeads);
    first_head = block % head_blocks * kPassHeads;
    token = block / head_blocks * PassTokens(kHeadSize) + threadIdx.x / kLanes;
    row = token / q_len, position = token % q_len;
    exists = row < p.rows;
    // The main kernel leaves the padding of a dense row alone.
    is_used =
        exists && (p.sequences.spans.data || position < p.sequences.Get(row, 0, kQuerySide).length);
  }

  INLINE bool HasHead(int i) const { return first_head + i < heads; }
  INLINE bool Uses(int i) const { return is_used && HasHead(i); }
  INLINE int64_t TokensFirst(int i) const { return int64_t{token} * heads + first_head + i; }
  INLINE int64_t HeadsFirst(int i) const {
    return (int64_t{row} * heads + first_head + i) * q_len + position;
  }
  // In units of eight features.
  INLINE int64_t Vector(int i) const { return TokensFirst(i) * kLanes + lane; }

  const int heads, q_len, lane = threadIdx.x % kLanes;
  int token, row, position, first_head;
  bool exists, is_used;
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
  if (isinf(x)) x = copysignf(kLargestFloat, x);  // Its remainder would be NaN.
#pragma unroll
  for (int i = 0; i < kTermsPerOffset; ++i) {
    const uint32_t term = __float_as_uint(x) & 0xffff0000;
    terms[i] = term >> 16, x -= __uint_as_float(term);
  }
}

// Computes the offsets, and zeroes the sum of dquery.
template <typename T, int kHeadSize>
INLINE void PrepareQueries(const Params& p, int block) {
  const Share<kHeadSize> share(p, block);
  uint4 out[kPassHeads] = {}, dout[kPassHeads] = {};
  float residual[kPassHeads] = {}, dresidual[kPassHeads] = {};
  const bool is_pair_used = __shfl_xor_sync(~0u, share.is_used, share.kLanes) | share.is_used;
#pragma unroll
  for (int i = 0; i < kPassHeads; ++i) {
    if (!share.Uses(i)) continue;
    out[i] = __ldcs(static_cast<const uint4*>(p.out) + share.Vector(i));
    dout[i] = __ldg(static_cast<const uint4*>(p.dout) + share.Vector(i));
    residual[i] =
        __ldg(p.residual + (p.has_residual_by_token ? share.TokensFirst(i) : share.HeadsFirst(i)));
    if (p.dresidual) dresidual[i] = __ldg(p.dresidual + share.HeadsFirst(i));
  }
#pragma unroll
  for (int i = 0; i < kPassHeads; ++i) {
    float delta = Dot<T>(out[i], dout[i]);
#pragma unroll
    for (int bit = 1; bit < share.kLanes; bit *= 2) delta += __shfl_xor_sync(~0u, delta, bit);
    if (is_pair_used && share.HasHead(i)) {
      for (char* half : p.sum_halves) reinterpret_cast<uint4*>(half)[share.Vector(i)] = {};
    }
    if (!share.Uses(i) || share.lane != 0) continue;
    Offsets offsets = {};
    // A query with no keys gets probabilities of zero, where -inf less -inf would give NaN.
    Split(residual[i] == -Infinity() ? -kLargestFloat : -residual[i] / p.scale,
          offsets.terms + kResidual * kTermsPerOffset);
    Split(dresidual[i] - delta, offsets.terms + kDelta * kTermsPerOffset);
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
    const QuerySum<kHeadSize> sum(p, share.token, share.first_head + i, is_odd);
    const float4* chunk = sum.Chunk(share.lane / 2);
    sums[i][0] = __ldcs(chunk), sums[i][1] = __ldcs(chunk + 2);
  }
  __syncwarp();  // The results overwrite what other lanes have just read.
#pragma unroll
  for (int i = 0; i < kPassHeads; ++i) {
    uint32_t words[4];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float4 x = sums[i][j];
      const uint32_t first = Pack<T>(x.x * p.scale, x.y * p.scale),
                     last = Pack<T>(x.z * p.scale, x.w * p.scale);
      const uint32_t got = __shfl_xor_sync(~0u, is_odd ? first : last, 1);
      words[2 * j] = is_odd ? got : first, words[2 * j + 1] = is_odd ? last : got;
    }
    if (share.exists && share.HasHead(i))
      static_cast<uint4*>(p.dquery)[share.Vector(i)] = {words[0], words[1], words[2], words[3]};
  }
}

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_KERNELS_SM90_BACKWARD_PASSES_CUH_
