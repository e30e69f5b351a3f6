// Merges the splits of split sequences, in a fixed order. A warp takes 128 features of one vector.
#pragma once

#include "xla_ffi/kernels/attention/remainders.cuh"
#include "xla_ffi/kernels/sm90/decode/params.h"
#include "xla_ffi/kernels/sm90/ptx.cuh"

namespace jax_fattn::hopper::decode {

inline constexpr int kMergedFeatures = 128;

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
  const Place to = p.PlaceOf(p.RowOf(own), own.first_query, vector / per_head, vector % per_head);
  const bool exists = feature < p.value_size;
  const auto totals_of = [&](int split) {
    const auto* all = reinterpret_cast<const float4*>(p.split_totals);
    const float4 x =
        split < own.splits ? __ldcg(all + first + split * vectors) : float4{0, 0, 0, 0};
    return Totals{x.x, x.y, x.z};
  };
  const float sink = p.sinks ? p.sinks[to.head] : -Infinity();
  GridDepWait();

  // In batches whose loads are all under way at once.
  constexpr int kBatch = 8;
  Totals all{-Infinity(), 0, 0};
  float4 sum = {};
  for (int begin = 0; begin < own.splits; begin += kBatch) {
    const Totals split = totals_of(begin + Lane() % kBatch);
    float4 splits[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t index = int64_t{first + (begin + i) * vectors} * p.value_size + feature;
      if (exists && begin + i < own.splits)
        splits[i] = __ldcg(reinterpret_cast<const float4*>(p.split_out + index));
    }
    float next = fmaxf(all.reference, ReferenceOf(split));
#pragma unroll
    for (int bit = 1; bit < kBatch; bit *= 2) next = fmaxf(next, __shfl_xor_sync(~0u, next, bit));
    const Totals weighed = RelativeTo(split, next);
    const float kept = RelativeTo({all.reference, 1, 1}, next).exact;
    sum = {sum.x * kept, sum.y * kept, sum.z * kept, sum.w * kept};
    all = {next, all.exact * kept, all.rounded * kept};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = __shfl_sync(~0u, weighed.exact, i);
      sum.x += weight * splits[i].x, sum.y += weight * splits[i].y;
      sum.z += weight * splits[i].z, sum.w += weight * splits[i].w;
      all.exact += weight, all.rounded += __shfl_sync(~0u, weighed.rounded, i);
    }
  }
  const int64_t quad = (int64_t{to.vector} * p.value_size + feature) / 4;
  if (exists) StoreMerged<T>(sum, FactorOf(all, sink), p.out, p.remainders, quad);
  StoreScalars<T>(feature == 0, all, p.lse, p.remainders, to.scalar);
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

}  // namespace jax_fattn::hopper::decode
