// Merges the parts of split sequences, in a fixed order. A warp takes 128 features of one vector.
#ifndef XLA_FFI_KERNELS_SM90_SERVING_MERGE_CUH_
#define XLA_FFI_KERNELS_SM90_SERVING_MERGE_CUH_

#include "xla_ffi/kernels/common/ptx.cuh"
#include "xla_ffi/kernels/sm90/serving/params.h"

namespace jax_fattn::hopper::serving {

inline constexpr int kMergedFeatures = 128;

// The one whose vectors include the `merged`-th.
INLINE Planned FindSplitSequence(const Params& p, int sequences, int merged) {
  int first = 0;
  for (int stride = 1 << 5 * ((31 - __clz(sequences)) / 5); stride > 0; stride /= 32) {
    const int last = first + (Lane() + 1) * stride - 1;
    const bool is_before = last < sequences && __ldcg(&p.planned[last].merged) <= merged;
    first += __popc(__ballot_sync(~0u, is_before)) * stride;
  }
  return p.planned[first];
}

template <typename T>
INLINE void MergeFeatures(const Params& p, const Planned& own, int merged, int feature) {
  const uint32_t per_head = own.queries * p.group, vectors = per_head * p.kv_heads;
  const uint32_t vector = merged - (own.merged - vectors);
  const int first = own.partials - own.parts * vectors + vector;
  const Place to = p.PlaceOf(p.RowOf(own), own.first_query, vector / per_head, vector % per_head);
  const bool exists = feature < p.value_size;
  const auto residual_of = [&](int part) {
    return part < own.parts ? __ldcg(p.partial_residual + first + part * vectors) : -Infinity();
  };
  const float sink = p.sinks ? p.sinks[to.head] : -Infinity();
  WaitForTheLastKernel();

  // In batches whose loads are all under way at once.
  constexpr int kBatch = 8;
  float peak = -Infinity(), total = 0;
  float4 sum = {};
  for (int begin = 0; begin < own.parts; begin += kBatch) {
    const float residual = residual_of(begin + Lane() % kBatch);
    float4 parts[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t index = int64_t{first + (begin + i) * vectors} * p.value_size + feature;
      if (exists && begin + i < own.parts)
        parts[i] = __ldcg(reinterpret_cast<const float4*>(p.partial_out + index));
    }
    float next = fmaxf(peak, residual);
#pragma unroll
    for (int bit = 1; bit < kBatch; bit *= 2) next = fmaxf(next, __shfl_xor_sync(~0u, next, bit));
    const auto weight_of = [&](float x) {
      return x == -Infinity() ? 0 : x == next ? 1 : __expf(x - next);
    };
    const float kept = weight_of(peak), own_weight = weight_of(residual);
    sum = {sum.x * kept, sum.y * kept, sum.z * kept, sum.w * kept}, total *= kept, peak = next;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = __shfl_sync(~0u, own_weight, i);
      sum.x += weight * parts[i].x, sum.y += weight * parts[i].y;
      sum.z += weight * parts[i].z, sum.w += weight * parts[i].w;
      total += weight;
    }
  }
  const float factor =
      total == 0 ? 0 : 1 / (total + (sink == -Infinity() ? 0 : __expf(sink - peak)));
  if (exists) {
    static_cast<uint2*>(p.out)[(int64_t{to.vector} * p.value_size + feature) / 4] = {
        Pack<T>(sum.x * factor, sum.y * factor), Pack<T>(sum.z * factor, sum.w * factor)};
  }
  if (feature == 0 && p.residual) p.residual[to.scalar] = peak + __logf(total);
}

// The plan is complete, since the main kernel waits for it before it lets this one start.
template <typename T>
INLINE void MergeParts(const Params& p) {
  constexpr int kWarps = kMergeThreads / 32;
  const int sequences = __ldcg(&p.plan->sequences), pieces = CeilDiv(p.value_size, kMergedFeatures);
  const int count = __ldcg(&p.plan->merged) * pieces;
  const int share = CeilDiv<uint32_t>(count, kWarps * gridDim.x);
  const int first = (threadIdx.x / 32 * gridDim.x + blockIdx.x) * share;
  Planned own{};
  for (uint32_t i = first; i < min(first + share, count); ++i) {
    const int merged = i / pieces, feature = i % pieces * kMergedFeatures + 4 * Lane();
    if (merged >= own.merged) own = FindSplitSequence(p, sequences, merged);
    MergeFeatures<T>(p, own, merged, feature);
  }
  WaitForTheLastKernel();  // What comes next waits only for this kernel.
}

}  // namespace jax_fattn::hopper::serving

#endif  // XLA_FFI_KERNELS_SM90_SERVING_MERGE_CUH_
