// Merges the splits of a split job. It has a block for each split, and each takes a share of its
// queries.
#pragma once

#include "xla_ffi/kernels/attention/remainders.cuh"
#include "xla_ffi/kernels/sm90/forward/params.h"

namespace jax_fattn::hopper::forward {

// Four features of one query, whose results in successive splits lie `stride` apart.
template <typename T>
INLINE void MergeQuad(const Params& p, int first, int stride, int splits, int head, int token,
                      int quad) {
  const int quads = p.value_size / 4;
  Totals all{-Infinity(), 0, 0};
  float max_logit = -Infinity();
  for (int i = 0; i < splits; ++i) {
    const Totals split = p.split_totals[first + i * stride];
    all.reference = fmaxf(all.reference, ReferenceOf(split));
    max_logit = fmaxf(max_logit, split.reference);
  }
  float4 sum = {};
#pragma unroll 4
  for (int i = 0; i < splits; ++i) {
    const Totals own = RelativeTo(p.split_totals[first + i * stride], all.reference);
    const float4 x =
        reinterpret_cast<const float4*>(p.split_out)[(first + i * stride) * quads + quad];
    sum.x += own.exact * x.x, sum.y += own.exact * x.y;
    sum.z += own.exact * x.z, sum.w += own.exact * x.w;
    all.exact += own.exact, all.rounded += own.rounded;
  }
  const int heads = p.kv_heads * p.group, scalar = head * p.q_len + token;
  const int64_t vector = (head / heads * p.q_len + token) * heads + head % heads;
  StoreMerged<T>(sum, FactorOf(all, p.sinks ? p.sinks[head] : -Infinity()), p.out, p.remainders,
                 vector * quads + quad);
  StoreScalars<T>(quad == 0, all, p.lse, p.remainders, scalar);
  if (quad == 0 && p.max_logits) p.max_logits[scalar] = max_logit;
}

template <typename T>
INLINE void MergeSplits(const Params& p, int slot) {
  const Jobs& jobs = p.lists.ways[p.lists.Fastest()];
  if (slot >= jobs.queue->work.slots) return;
  const auto [index, split, splits] = jobs.splits[slot];
  const int queries = jobs.width * kUnitQueries, quads = p.value_size / 4;
  const int begin = queries * split / splits, end = queries * (split + 1) / splits;
  for (int i = begin * quads + threadIdx.x; i < end * quads; i += kMergeThreads) {
    const int query = i / quads;
    const Strip strip = jobs.StripOf(index, query / kUnitQueries);
    const int token = strip.number * kUnitQueries + query % kUnitQueries;
    const int row = strip.head / (p.kv_heads * p.group);
    if (!strip.exists || token >= p.sequences.Get(row, 0, kQuerySide).length) continue;
    MergeQuad<T>(p, (slot - split) * queries + query, queries, splits, strip.head, token,
                 i % quads);
  }
}

}  // namespace jax_fattn::hopper::forward
