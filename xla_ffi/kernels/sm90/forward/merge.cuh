// Merges the parts of a split job. It has a block for each part, and each takes a share of its
// queries.
#ifndef XLA_FFI_KERNELS_SM90_FORWARD_MERGE_CUH_
#define XLA_FFI_KERNELS_SM90_FORWARD_MERGE_CUH_

#include "xla_ffi/kernels/common/remainders.cuh"
#include "xla_ffi/kernels/sm90/forward/params.h"

namespace jax_fattn::hopper::forward {

// Four features of one query, whose results in successive parts lie `stride` apart.
template <typename T>
INLINE void MergeQuad(const Params& p, int first, int stride, int parts, int head, int token,
                      int quad) {
  const int quads = p.value_size / 4;
  Totals all{-Infinity(), 0, 0};
  float max_logit = -Infinity();
  for (int i = 0; i < parts; ++i) {
    const Totals part = p.partial_totals[first + i * stride];
    all.reference = fmaxf(all.reference, ReferenceOf(part));
    max_logit = fmaxf(max_logit, part.reference);
  }
  float4 sum = {};
#pragma unroll 4
  for (int i = 0; i < parts; ++i) {
    const Totals own = RelativeTo(p.partial_totals[first + i * stride], all.reference);
    const float4 x =
        reinterpret_cast<const float4*>(p.partial_out)[(first + i * stride) * quads + quad];
    sum.x += own.exact * x.x, sum.y += own.exact * x.y;
    sum.z += own.exact * x.z, sum.w += own.exact * x.w;
    all.exact += own.exact, all.rounded += own.rounded;
  }
  const int heads = p.kv_heads * p.group, scalar = head * p.q_len + token;
  const int64_t vector = (head / heads * p.q_len + token) * heads + head % heads;
  StoreMerged<T>(sum, FactorOf(all, p.sinks ? p.sinks[head] : -Infinity()), p.out, p.remainders,
                 vector * quads + quad);
  StoreScalars<T>(quad == 0, all, p.residual, p.remainders, scalar);
  if (quad == 0 && p.max_logits) p.max_logits[scalar] = max_logit;
}

template <typename T>
INLINE void MergeParts(const Params& p, int partial) {
  const Jobs& jobs = p.lists.ways[p.lists.Fastest()];
  if (partial >= jobs.queue->work.partials) return;
  const auto [index, part, parts] = jobs.parts[partial];
  const int queries = jobs.width * kUnitQueries, quads = p.value_size / 4;
  const int begin = queries * part / parts, end = queries * (part + 1) / parts;
  for (int i = begin * quads + threadIdx.x; i < end * quads; i += kMergeThreads) {
    const int query = i / quads;
    const Strip strip = jobs.StripOf(index, query / kUnitQueries);
    const int token = strip.number * kUnitQueries + query % kUnitQueries;
    const int row = strip.head / (p.kv_heads * p.group);
    if (!strip.exists || token >= p.sequences.Get(row, 0, kQuerySide).length) continue;
    MergeQuad<T>(p, (partial - part) * queries + query, queries, parts, strip.head, token,
                 i % quads);
  }
}

}  // namespace jax_fattn::hopper::forward

#endif  // XLA_FFI_KERNELS_SM90_FORWARD_MERGE_CUH_
