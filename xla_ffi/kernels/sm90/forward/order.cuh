// One block sorts the sequences that have queries, longest first, and numbers their items.
// Equally long ones come in any order, which changes no result.
#pragma once

#include "xla_ffi/kernels/common/block.cuh"
#include "xla_ffi/kernels/sm90/forward/params.h"

namespace jax_fattn::hopper::forward {

INLINE Queued Describe(const Params& p, uint32_t sequence) {
  const uint32_t per_row = p.sequences.per_row, row = sequence / per_row;
  const Extent queries = p.sequences.Get(row, sequence % per_row, kQuerySide);
  const Extent keys = p.sequences.Get(row, sequence % per_row, kKeySide);
  const bool is_mixed = p.is_mixed && p.is_mixed[sequence];
  return {0,
          0,
          int(row),
          int(queries.start),
          int(queries.length),
          int(keys.start),
          int(keys.length),
          is_mixed};
}

// A float's leading bits make 16 ranks of each doubling.
INLINE int RankOf(const Queued& sequence) {
  return (__float_as_int(float(kLargestInt)) - __float_as_int(float(sequence.keys + 1))) >> 19;
}

INLINE void OrderSequences(const Params& p) {
  __shared__ int places[kPrepareThreads];  // They are indexed by rank.
  const int sequences = p.rows * p.sequences.per_row;
  places[threadIdx.x] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < sequences; i += kPrepareThreads) {
    if (const Queued sequence = Describe(p, i); sequence.queries)
      atomicAdd(&places[RankOf(sequence)], 1);
  }
  __syncthreads();
  int used = 0;
  places[threadIdx.x] = SumBeforeThread(places[threadIdx.x], used);
  __syncthreads();
  for (int i = threadIdx.x; i < sequences; i += kPrepareThreads) {
    if (const Queued sequence = Describe(p, i); sequence.queries)
      p.order[atomicAdd(&places[RankOf(sequence)], 1)] = sequence;
  }
  __syncthreads();

  int count = 0;
  for (int first = 0; first < used; first += kPrepareThreads) {
    const int place = first + threadIdx.x;
    const int items = place < used ? p.ItemsPerHead(p.order[place].queries) * p.kv_heads : 0;
    const int before = SumBeforeThread(items, count);
    if (place < used) p.order[place].first_item = before, p.order[place].end_item = before + items;
  }
  if (threadIdx.x < 32) p.order[used + threadIdx.x].end_item = kLargestInt;
  if (threadIdx.x == 0) *p.queue = {0, count};
}

}  // namespace jax_fattn::hopper::forward
