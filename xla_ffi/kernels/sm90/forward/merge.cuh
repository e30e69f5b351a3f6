// Merges a split job. It has a block for each split, and each takes a share of the job's queries.
#pragma once

#include "xla_ffi/kernels/attention/merge.cuh"
#include "xla_ffi/kernels/sm90/forward/params.h"

namespace jax_fattn::hopper::forward {

template <typename T>
INLINE void MergeSplits(const Params& p, int slot) {
  const Jobs& jobs = p.lists.ways[p.lists.Fastest()];
  if (slot >= jobs.queue->work.slots) return;
  const auto [index, split, splits] = jobs.splits[slot];
  const int queries = jobs.width * kUnitQueries, heads = p.kv_heads * p.group;
  const int begin = queries * split / splits, end = queries * (split + 1) / splits;
  for (int query = begin + threadIdx.x / 32; query < end; query += kMergeThreads / 32) {
    const Strip strip = jobs.StripOf(index, query / kUnitQueries);
    const int token = strip.number * kUnitQueries + query % kUnitQueries, row = strip.head / heads;
    if (!strip.exists || token >= p.sequences.Get(row, 0, kQuerySide).length) continue;
    const ResultPlace to{(row * p.q_len + token) * heads + strip.head % heads,
                         strip.head * p.q_len + token, strip.head};
    const SplitResults results{(slot - split) * queries + query, queries, splits};
    for (int first = 0; first < p.value_size; first += kMergedFeatures)
      Merge<T>(p, results, to, first + 4 * Lane(), [] {});
  }
}

}  // namespace jax_fattn::hopper::forward
