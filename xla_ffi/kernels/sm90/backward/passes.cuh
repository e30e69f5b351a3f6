// The passes over the queries before and after the main kernel. Both are bound by memory.
#pragma once

#include "xla_ffi/kernels/sm90/backward/findings.cuh"
#include "xla_ffi/kernels/sm90/backward/query_sum.cuh"
#include "xla_ffi/kernels/sm90/backward/words.cuh"

namespace jax_fattn::hopper::backward {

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

INLINE void SplitInThree(float x, uint16_t* terms) {
  if (isinf(x)) x = copysignf(kLargestFloat, x);  // Its remainder would be NaN.
#pragma unroll
  for (int i = 0; i < kTermsPerOffset; ++i) {
    const uint32_t term = __float_as_uint(x) & 0xffff0000;
    terms[i] = term >> 16, x -= __uint_as_float(term);
  }
}

struct SavedScalars {
  float lse = 0, dlse = 0;
  float factor = 1, remainder = 0;  // Both are as in Remainders.
};

INLINE SavedScalars LoadScalars(const Params& p, const Portion& at) {
  const int64_t index = at.HeadsFirst(at.lane);
  SavedScalars own;
  own.lse = __ldg(p.lse + (p.has_lse_by_token ? at.TokensFirst(at.lane) : index));
  if (p.dlse) own.dlse = __ldg(p.dlse + index);
  if (p.remainders.factor) own.factor = __ldg(p.remainders.factor + index);
  if (p.remainders.lse) own.remainder = __ldg(p.remainders.lse + index);
  return own;
}

// `product` is that of out and dout.
INLINE void PutScalars(const Params& p, const Portion& at, const SavedScalars& own, float product) {
  const int head = at.first_head + at.lane;
  const int64_t place = p.PlaceOfQuery(head, at.token);
  // A query with no keys gets probabilities of zero, where -inf less -inf would give NaN.
  const bool is_dead = own.lse == -Infinity();
  const float lse = is_dead ? Infinity() : own.lse;
  const float remainder = is_dead ? 0 : own.remainder;
  const float delta = is_dead ? 0 : own.factor * product - own.dlse;
  Offsets offsets = {};
  SplitInThree(-lse / Score(p.score, TracedScale(p.score, at.row)).dot_scale(),
               offsets.terms + kLse * kTermsPerOffset);
  SplitInThree(-delta, offsets.terms + kDelta * kTermsPerOffset);
  p.offsets[place] = offsets;
  p.lses[place] = lse, p.lse_remainders[place] = remainder;
  if (p.scalars) p.scalars[at.HeadsFirst(at.lane)] = {lse, delta, -remainder * kLog2E, 0};
  if (kHasDropout) {
    const Seeds seeds = p.dropout.seeds[at.row * at.heads + head];
    p.drop_records[place] = {delta, DropoutWord(seeds, kQuerySide, at.position), seeds};
  }
  if (kIsOrdered) p.additions[place] = 0;
}

// Computes the offsets, and zeroes the sum of dquery, or else dquery itself where it is padding.
INLINE void PrepareQueries(const Params& p, int block) {
  const Portion own(p, block);
#pragma unroll
  for (int i = 0; i < kPassHeads; ++i) {
    if constexpr (kOwnsRows) {
      if (own.exists && !own.is_used && own.HasHead(i) && own.lane < kHeadWords)
        static_cast<uint4*>(p.dquery)[own.TokensFirst(i) * kHeadWords + own.lane] = {};
      continue;
    }
    if (kLeavesDQuery) break;
    const QuerySum sum(p, own.token, own.first_head + i, own.lane % 4);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int chunk = (own.lane + half * own.kLanes) / 4;
      if (own.Uses(i) && chunk < kSizes.chunks()) *sum.Chunk(chunk) = {};
    }
  }
  uint4 out[kPassHeads] = {}, dout[kPassHeads] = {};
  uint2 remainders[kPassHeads] = {};
#pragma unroll
  for (int i = 0; i < kPassHeads; ++i) {
    if (!own.Uses(i) || own.lane >= kValueWords) continue;
    const int64_t word = own.TokensFirst(i) * kValueWords + own.lane;
    out[i] = __ldcs(static_cast<const uint4*>(p.out) + word);
    dout[i] = __ldg(static_cast<const uint4*>(p.dout) + word);
    if (p.remainders.out) remainders[i] = __ldcs(reinterpret_cast<uint2*>(p.remainders.out) + word);
  }
  // Each of a token's first lanes speaks for one head.
  static_assert(Portion::kLanes >= kPassHeads);
  const bool speaks = own.lane < kPassHeads && own.Uses(own.lane);
  SavedScalars scalars;
  if (speaks) scalars = LoadScalars(p, own);
  float product = 0, reach = 0;
#pragma unroll
  for (int i = 0; i < kPassHeads; ++i) {
    float x[8], y[8], sum = 0, bound = 0;
    Restore<Element>(out[i], remainders[i], x), Widen<Element>(dout[i], y);
#pragma unroll
    for (int j = 0; j < 8; ++j) sum += x[j] * y[j], bound += fmaxf(fabsf(x[j]), 1) * fabsf(y[j]);
    sum = SumOfGroup<Portion::kLanes>(sum);
    if (kIsHalf<Element>) bound = SumOfGroup<Portion::kLanes>(bound);
    if (own.lane == i) product = sum, reach = bound + fabsf(scalars.dlse);
  }
  if (speaks) PutScalars(p, own, scalars, product);
  const bool is_live = speaks && scalars.lse != -Infinity();
  const Findings found = Findings::OfQuery(scalars.lse, is_live ? reach : 0).OfBlock();
  if (threadIdx.x == 0) p.findings[block] = found.Bits();
}

// Puts the features of the sum of dquery in order, then scales and narrows them.
INLINE void FinishQueries(const Params& p, int block) {
  const Portion own(p, block);
  const bool is_odd = own.lane % 2;
  // The addresses first, or ptxas waits for one head's load among the branches of the next's.
  const float4* chunks[kPassHeads];
#pragma unroll
  for (int i = 0; i < kPassHeads; ++i)
    chunks[i] = QuerySum(p, own.token, own.first_head + i, is_odd).Chunk(own.lane / 2);
  float4 sums[kPassHeads][2];
#pragma unroll
  for (int i = 0; i < 2 * kPassHeads; ++i) {
    const bool exists = own.Uses(i / 2) && own.lane / 2 < kSizes.chunks();
    sums[i / 2][i % 2] = LoadOnceIf(exists, chunks[i / 2] + i % 2 * 2);
  }
  const float scale = Score(p.score, own.exists ? TracedScale(p.score, own.row) : 1).dot_scale() *
                      (kIsHalf<Element> ? __ldcg(p.headroom) : 1);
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
    if (!own.exists || !own.HasHead(i) || own.lane >= kHeadWords) continue;
#pragma unroll
    for (float& feature : features) feature *= scale;
    static_cast<uint4*>(p.dquery)[own.TokensFirst(i) * kHeadWords + own.lane] = Narrow(features);
  }
}

}  // namespace jax_fattn::hopper::backward
