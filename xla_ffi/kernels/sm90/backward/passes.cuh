// The passes over the queries before and after the main kernel. Both are bound by memory.
#ifndef XLA_FFI_KERNELS_SM90_BACKWARD_PASSES_CUH_
#define XLA_FFI_KERNELS_SM90_BACKWARD_PASSES_CUH_

#include "xla_ffi/kernels/common/softmax.cuh"
#include "xla_ffi/kernels/sm90/backward/centres.cuh"
#include "xla_ffi/kernels/sm90/backward/query_sum.cuh"

namespace jax_fattn::hopper {

// A thread's eight features of one token, in kPassHeads heads.
struct Portion {
  static constexpr int kLanes = kSizes.pass_lanes();

  INLINE Portion(const Params& p, int block) : heads(p.heads()), q_len(p.q_len) {
    const int head_blocks = CeilDiv(heads, kPassHeads);
    first_head = block % head_blocks * kPassHeads;
    token = block / head_blocks * kSizes.pass_tokens() + threadIdx.x / kLanes;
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

  const int heads, q_len, lane = threadIdx.x % kLanes;
  int token, row, position, first_head;
  bool exists, is_used;
};

INLINE void Split(float x, uint16_t* terms) {
  if (isinf(x)) x = copysignf(kLargestFloat, x);  // Its remainder would be NaN.
#pragma unroll
  for (int i = 0; i < kTermsPerOffset; ++i) {
    const uint32_t term = __float_as_uint(x) & 0xffff0000;
    terms[i] = term >> 16, x -= __uint_as_float(term);
  }
}

struct QueryScalars {
  float residual, dresidual, share;
};

// `product` is that of out and dout.
INLINE void PutScalars(const Params& p, const Portion& at, const QueryScalars& own, float product) {
  const int head = at.first_head + at.lane;
  const int64_t place = p.PlaceOfQuery(head, at.token);
  // A query with no keys gets probabilities of zero, where -inf less -inf would give NaN.
  const bool is_dead = own.residual == -Infinity();
  const float residual = is_dead ? Infinity() : own.residual;
  Offsets offsets = {};
  Split(-residual / p.scale, offsets.terms + kResidual * kTermsPerOffset);
  Split(own.dresidual - product, offsets.terms + kDelta * kTermsPerOffset);
  p.offsets[place] = offsets, p.residuals[place] = residual;
  if (kRecentres)
    p.excesses[place] = is_dead ? 0 : (own.share - 1) * product - own.share * own.dresidual;
  const float delta = is_dead ? 0 : product - own.dresidual;
  if (kHasBias && p.scalars) p.scalars[at.HeadsFirst(at.lane)] = {residual, delta};
  if (kHasDropout) {
    const Seeds seeds = p.terms.seeds[at.row * at.heads + head];
    p.drop_records[place] = {delta, DropoutWord(seeds, kQuerySide, at.position), seeds};
  }
  if (kIsOrdered) p.additions[place] = 0;
}

// Computes the offsets, and zeroes the sum of dquery.
INLINE void PrepareQueries(const Params& p, int block) {
  const Portion own(p, block);
  uint4 out[kPassHeads] = {}, dout[kPassHeads] = {};
#pragma unroll
  for (int i = 0; i < kPassHeads; ++i) {
    if (!own.Uses(i) || own.lane >= kValueWords) continue;
    const int64_t word = own.TokensFirst(i) * kValueWords + own.lane;
    out[i] = __ldcs(static_cast<const uint4*>(p.out) + word);
    dout[i] = __ldg(static_cast<const uint4*>(p.dout) + word);
  }
  // Each of a token's first lanes speaks for one head.
  static_assert(Portion::kLanes >= kPassHeads);
  const bool speaks = own.lane < kPassHeads && own.Uses(own.lane);
  QueryScalars scalars{0, 0, 1};
  if (speaks) {
    const int64_t index = own.HeadsFirst(own.lane);
    scalars.residual =
        __ldg(p.residual + (p.has_residual_by_token ? own.TokensFirst(own.lane) : index));
    if (p.dresidual) scalars.dresidual = __ldg(p.dresidual + index);
    if (p.shares) scalars.share = __ldg(p.shares + index);
  }
  float product = 0;
#pragma unroll
  for (int i = 0; i < kPassHeads; ++i) {
    const QuerySum sum(p, own.token, own.first_head + i, own.lane % 4);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int chunk = (own.lane + half * own.kLanes) / 4;
      if (own.Uses(i) && chunk < kSizes.chunks()) *sum.Chunk(chunk) = {};
    }
  }
#pragma unroll
  for (int i = 0; i < kPassHeads; ++i) {
    const float of_head = SumOfGroup<Portion::kLanes>(Dot(out[i], dout[i]));
    if (own.lane == i) product = of_head;
  }
  if (speaks) PutScalars(p, own, scalars, product);
  const float size = fabsf(scalars.residual);
  const bool found_huge = __syncthreads_or(size > kHugeResidual && size < Infinity());
  if (threadIdx.x == 0) p.found_huge[block] = found_huge;
}

// For all threads of the main kernel.
INLINE bool HasHugeResiduals(const Params& p) {
  uint32_t found = 0;
  for (int i = threadIdx.x; i < p.pass_blocks / 16; i += blockDim.x) {
    const uint4 word = __ldcg(reinterpret_cast<const uint4*>(p.found_huge) + i);
    found |= word.x | word.y | word.z | word.w;
  }
  return __syncthreads_or(found);
}

// Puts the features of the sum of dquery in order, then corrects, scales and narrows them.
INLINE void FinishQueries(const Params& p, int block) {
  const Portion own(p, block);
  const bool is_odd = own.lane % 2;
  float4 sums[kPassHeads][2] = {};
#pragma unroll
  for (int i = 0; i < kPassHeads; ++i) {
    if (!own.Uses(i) || own.lane / 2 >= kSizes.chunks()) continue;
    const float4* chunk = QuerySum(p, own.token, own.first_head + i, is_odd).Chunk(own.lane / 2);
    sums[i][0] = __ldcs(chunk), sums[i][1] = __ldcs(chunk + 2);
  }
  float own_excess = 0;
  if (kRecentres && own.lane < kPassHeads && own.Uses(own.lane)) {
    own_excess = __ldcs(p.excesses + p.PlaceOfQuery(own.first_head + own.lane, own.token));
    if (p.shares && own_excess != 0) own_excess *= __ldg(p.shares + own.HeadsFirst(own.lane));
  }
  const int sequence =
      kRecentres && own.is_used ? p.sequences.IndexAt(own.row, own.position, kQuerySide) : 0;
  uint4 centres[kPassHeads] = {};
#pragma unroll
  for (int i = 0; i < kPassHeads; ++i) {
    if (!kRecentres || !own.Uses(i) || own.lane >= kHeadWords) continue;
    const int kv_head = uint32_t(own.first_head + i) / p.group;
    centres[i] = __ldg(CentreOf(p, own.row, sequence, kv_head) + own.lane);
  }
  // The results overwrite what the other token of the pair has just read.
  Portion::kLanes < 32 ? __syncwarp() : __syncthreads();
#pragma unroll
  for (int i = 0; i < kPassHeads; ++i) {
    float features[8];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float4 x = sums[i][j];
      const float got[] = {__shfl_xor_sync(~0u, is_odd ? x.x : x.z, 1),
                           __shfl_xor_sync(~0u, is_odd ? x.y : x.w, 1)};
      features[4 * j] = is_odd ? got[0] : x.x, features[4 * j + 1] = is_odd ? got[1] : x.y;
      features[4 * j + 2] = is_odd ? x.z : got[0], features[4 * j + 3] = is_odd ? x.w : got[1];
    }
    const float excess = kRecentres ? __shfl_sync(~0u, own_excess, i, own.kLanes) : 0;
    if (!own.exists || !own.HasHead(i) || own.lane >= kHeadWords) continue;
    float centre[8];
    Widen(excess != 0 ? centres[i] : uint4{}, centre);  // A spare sequence has none.
#pragma unroll
    for (int j = 0; j < 8; ++j) features[j] = (features[j] - excess * centre[j]) * p.scale;
    static_cast<uint4*>(p.dquery)[own.TokensFirst(i) * kHeadWords + own.lane] = Narrow(features);
  }
}

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_KERNELS_SM90_BACKWARD_PASSES_CUH_
