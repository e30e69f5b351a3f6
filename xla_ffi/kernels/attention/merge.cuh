// Merges the results of the splits of a query's keys, in a fixed order.
#pragma once

#include "xla_ffi/kernels/attention/remainders.cuh"

namespace jax_fattn {

inline constexpr int kMergedFeatures = 128;  // A warp merges so many features of one query.

// A split writes its output in float32, and its totals here. Neither counts the sink.
INLINE void StoreSplit(bool speaks, const Totals& totals, Totals* to) {
  StoreIf(speaks, reinterpret_cast<uint4*>(to),
          {__float_as_uint(totals.reference), __float_as_uint(totals.exact),
           __float_as_uint(totals.rounded), 0});
}

// A query's results in `count` splits lie `stride` apart among the splits' vectors.
struct SplitResults {
  int first, stride, count;
};

// The totals of a split's weights, if those were relative to exp(reference).
INLINE Totals RelativeTo(const Totals& split, float reference) {
  const float factor = split.exact == 0               ? 0
                       : split.reference == reference ? 1
                                                      : __expf(split.reference - reference);
  return {reference, split.exact * factor, split.rounded * factor};
}

// The lane has four features from `feature` on. `await` is called before the first split is read.
template <typename T, typename Params, typename Await>
INLINE void Merge(const Params& p, SplitResults splits, ResultPlace to, int feature,
                  const Await& await) {
  const bool exists = feature < p.value_size;
  const float sink = p.sinks ? p.sinks[to.head] : -Infinity();
  await();

  constexpr int kBatch = 8;  // The loads of so many splits are under way at once.
  Totals all{-Infinity(), 0, 0};
  float max_logit = -Infinity();
  float4 sum = {};
  for (int begin = 0; begin < splits.count; begin += kBatch) {
    const auto index_of = [&](int i) {
      return int64_t{splits.first + (begin + i) * splits.stride};
    };
    float4 own = {-Infinity(), 0, 0, 0}, outs[kBatch] = {};
    if (begin + Lane() % kBatch < splits.count)
      own = __ldcg(reinterpret_cast<const float4*>(p.split_totals) + index_of(Lane() % kBatch));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float* out = p.split_out + index_of(i) * p.value_size + feature;
      if (exists && begin + i < splits.count)
        outs[i] = __ldcg(reinterpret_cast<const float4*>(out));
    }
    // A split with no weights has no say in the merged reference.
    float next = fmaxf(all.reference, own.y == 0 ? -Infinity() : own.x);
    max_logit = fmaxf(max_logit, own.x);
#pragma unroll
    for (int bit = 1; bit < kBatch; bit *= 2) next = fmaxf(next, __shfl_xor_sync(~0u, next, bit));
    const Totals weighed = RelativeTo({own.x, own.y, own.z}, next);
    const float kept = RelativeTo({all.reference, 1, 1}, next).exact;
    sum = {sum.x * kept, sum.y * kept, sum.z * kept, sum.w * kept};
    all = {next, all.exact * kept, all.rounded * kept};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = __shfl_sync(~0u, weighed.exact, i);
      sum.x += weight * outs[i].x, sum.y += weight * outs[i].y;
      sum.z += weight * outs[i].z, sum.w += weight * outs[i].w;
      all.exact += weight, all.rounded += __shfl_sync(~0u, weighed.rounded, i);
    }
  }

  const float factor = FactorOf(all, sink);
  sum = {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor};
  const int64_t quad = (int64_t{to.vector} * p.value_size + feature) / 4;
  if constexpr (kBytesOf<T> == 1) {
    if (exists) reinterpret_cast<uint32_t*>(p.out)[quad] = PackFour<T>(sum.x, sum.y, sum.z, sum.w);
  } else if (exists && kIsWide<T>) {
    reinterpret_cast<float4*>(p.out)[quad] = sum;
  } else if (exists) {
    reinterpret_cast<uint2*>(p.out)[quad] = {Pack<T>(sum.x, sum.y), Pack<T>(sum.z, sum.w)};
    if (p.remainders.out)
      reinterpret_cast<uint32_t*>(p.remainders.out)[quad] = PackRemainders<T>(sum);
  }
  StoreScalars<T>(feature == 0, all, p.lse, p.remainders, to.scalar);
  if (!p.max_logits) return;
#pragma unroll
  for (int bit = 1; bit < kBatch; bit *= 2)
    max_logit = fmaxf(max_logit, __shfl_xor_sync(~0u, max_logit, bit));
  if (feature == 0) p.max_logits[to.scalar] = max_logit;
}

}  // namespace jax_fattn
