// Finds the sequences that were split, and merges each of their vectors.
#pragma once

#include "xla_ffi/kernels/attention/merge.cuh"
#include "xla_ffi/kernels/common/order.cuh"
#include "xla_ffi/kernels/decoding/params.h"

namespace jax_fattn::decoding {

// The one whose vectors include the `merged`-th.
INLINE Scheduled FindSplitSequence(const Params& p, int sequences, int merged) {
  int first = 0;
  for (int stride = 1 << 5 * ((31 - __clz(sequences)) / 5); stride > 0; stride /= 32) {
    const int last = first + (Lane() + 1) * stride - 1;
    const bool is_before = last < sequences && __ldcg(&p.scheduled[last].merged) <= merged;
    first += __popc(__ballot_sync(~0u, is_before)) * stride;
  }
  return p.scheduled[first];
}

template <typename T>
INLINE void MergeFeatures(const Params& p, const Scheduled& own, int merged, int feature) {
  const uint32_t per_head = own.queries * p.group, vectors = per_head * p.kv_heads;
  const uint32_t vector = merged - (own.merged - vectors);
  const int first = own.slots - own.splits * vectors + vector;
  const ResultPlace to =
      p.PlaceOf(p.RowOf(own), own.first_query, vector / per_head, vector % per_head);
  Merge<T>(p, {first, int(vectors), own.splits}, to, feature, [] { GridDepWait(); });
}

// The schedule is complete, since the main kernel waits for it before it lets this one start.
template <typename T>
INLINE void MergeSplits(const Params& p) {
  constexpr int kWarps = kMergeThreads / 32;
  const int sequences = __ldcg(&p.schedule->sequences),
            pieces = CeilDiv(p.value_size, kMergedFeatures);
  const int count = __ldcg(&p.schedule->merged) * pieces;
  const int share = CeilDiv<uint32_t>(count, kWarps * gridDim.x);
  const int first = (threadIdx.x / 32 * gridDim.x + blockIdx.x) * share;
  Scheduled own{};
  for (uint32_t i = first; i < min(first + share, count); ++i) {
    const int merged = i / pieces, feature = i % pieces * kMergedFeatures + 4 * Lane();
    if (merged >= own.merged) own = FindSplitSequence(p, sequences, merged);
    MergeFeatures<T>(p, own, merged, feature);
  }
  GridDepWait();  // What comes next waits only for this kernel.
}

}  // namespace jax_fattn::decoding
