// Merges the parts of a split job. It has a block for each part, and each takes a share of its
// queries.
#ifndef XLA_FFI_KERNELS_SM90_FORWARD_MERGE_CUH_
#define XLA_FFI_KERNELS_SM90_FORWARD_MERGE_CUH_

#include "xla_ffi/kernels/common/floats.cuh"
#include "xla_ffi/kernels/sm90/forward/params.h"

namespace jax_fattn::hopper::forward {

// Eight features of one query, whose results in successive parts lie `stride` apart.
template <typename T>
INLINE void MergeWord(const Params& p, int first, int stride, int parts, int head, int token,
                      int word) {
  const int words = p.value_size / 8;
  float peak = -Infinity(), max_logit = -Infinity(), total = 0;
  for (int i = 0; i < parts; ++i) {
    peak = fmaxf(peak, p.partial_residual[first + i * stride]);
    if (p.max_logits) max_logit = fmaxf(max_logit, p.partial_max_logits[first + i * stride]);
  }
  float2 sums[4] = {};
#pragma unroll 4
  for (int i = 0; i < parts; ++i) {
    const float own = p.partial_residual[first + i * stride];
    const float weight = own == -Infinity() ? 0 : own == peak ? 1 : __expf(own - peak);
    const uint4 x = static_cast<const uint4*>(p.partial_out)[(first + i * stride) * words + word];
    const uint32_t pairs[] = {x.x, x.y, x.z, x.w};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 pair = Unpack<T>(pairs[j]);
      sums[j].x += weight * pair.x, sums[j].y += weight * pair.y;
    }
    total += weight;
  }
  const float sink = p.sinks ? p.sinks[head] : -Infinity();
  const float factor =
      total == 0 ? 0 : 1 / (total + (sink == -Infinity() ? 0 : __expf(sink - peak)));
  const auto packed = [&](int j) { return Pack<T>(sums[j].x * factor, sums[j].y * factor); };
  const int heads = p.kv_heads * p.group, scalar = head * p.q_len + token;
  const int64_t vector = (head / heads * p.q_len + token) * heads + head % heads;
  static_cast<uint4*>(p.out)[vector * words + word] = {packed(0), packed(1), packed(2), packed(3)};
  if (word == 0 && p.residual) p.residual[scalar] = peak + __logf(total);
  if (word == 0 && p.max_logits) p.max_logits[scalar] = max_logit;
}

template <typename T>
INLINE void MergeParts(const Params& p, int partial) {
  const Jobs& jobs = p.lists.ways[p.lists.Fastest()];
  if (partial >= jobs.queue->work.partials) return;
  const auto [index, part, parts] = jobs.parts[partial];
  const int queries = jobs.width * kUnitQueries, words = p.value_size / 8;
  const int begin = queries * part / parts, end = queries * (part + 1) / parts;
  for (int i = begin * words + threadIdx.x; i < end * words; i += kMergeThreads) {
    const int query = i / words;
    const Strip strip = jobs.StripOf(index, query / kUnitQueries);
    const int token = strip.number * kUnitQueries + query % kUnitQueries;
    const int row = strip.head / (p.kv_heads * p.group);
    if (!strip.exists || token >= p.sequences.Get(row, 0, kQuerySide).length) continue;
    MergeWord<T>(p, (partial - part) * queries + query, queries, parts, strip.head, token,
                 i % words);
  }
}

}  // namespace jax_fattn::hopper::forward

#endif  // XLA_FFI_KERNELS_SM90_FORWARD_MERGE_CUH_
