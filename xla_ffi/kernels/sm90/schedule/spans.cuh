// One block cuts a row into a span for each run of equal ids. If an id comes back, or the runs are
// too many, the row is mixed: it gets one span, inside which the ids are compared.
#pragma once

#include "xla_ffi/kernels/common/block.cuh"
#include "xla_ffi/kernels/sm90/schedule/params.h"

namespace jax_fattn::hopper {

class RowCutter {
 public:
  INLINE RowCutter(const SpanParams& p, int64_t row)
      : p_(p),
        row_(row),
        tokens_(p.rows.tokens[kQuerySide]),
        ids_(p.ids.data + row * p.ids.stride),
        spans_(reinterpret_cast<int4*>(p.spans) + row * p.capacity) {}

  INLINE void Run() const {
    const int queries = p_.rows.Get(row_, 0, kQuerySide).length,
              keys = p_.rows.Get(row_, 0, kKeySide).length;
    const int runs = FindRuns();
    // A bottom-right diagonal follows the row's lengths, not those of a run.
    const bool is_mixed = p_.rows.bottom_right || runs > p_.capacity || DoesAnIdReturn(runs);
    for (int i = threadIdx.x; i < p_.capacity; i += kSpanThreads) {
      int start = tokens_, end = tokens_;
      if (is_mixed && i == 0) start = 0;
      if (!is_mixed && i < runs) start = spans_[i].x, end = spans_[i].y;
      spans_[i] = {start, max(min(end, queries) - start, 0), start, max(min(end, keys) - start, 0)};
    }
    if (threadIdx.x == 0) p_.is_mixed[row_] = is_mixed;
  }

 private:
  INLINE int IdAt(int token) const {
    return token >= 0 && token < tokens_ ? __ldg(ids_ + token) : -1;
  }

  // Counts them, and leaves the start and the end of each in its span.
  INLINE int FindRuns() const {
    const int share = CeilDiv(tokens_ + 1, kSpanThreads), first = threadIdx.x * share;
    int own = 0, runs = 0;
#pragma unroll 4
    for (int token = first; token < first + share; ++token)
      own += IdAt(token) >= 0 & IdAt(token) != IdAt(token - 1);
    int begun = SumBeforeThread(own, runs);
    for (int token = first; token < first + share && runs <= p_.capacity; ++token) {
      const int before = IdAt(token - 1), id = IdAt(token);
      if (id != before && before >= 0) spans_[begun - 1].y = token;
      if (id != before && id >= 0) spans_[begun++].x = token;
    }
    __syncthreads();
    return runs;
  }

  INLINE bool DoesAnIdReturn(int runs) const {
    bool falls = false;
    for (int i = threadIdx.x + 1; i < runs; i += kSpanThreads)
      falls |= IdAt(spans_[i].x) <= IdAt(spans_[i - 1].x);
    if (!__syncthreads_or(falls)) return false;

    // A hash set that stays half empty.
    int32_t* seen = p_.seen + row_ * 2 * p_.capacity;
    const uint32_t buckets = 2 * runs;
    for (int i = threadIdx.x; i < buckets; i += kSpanThreads) seen[i] = -1;
    __syncthreads();
    bool returns = false;
    for (int i = threadIdx.x; i < runs; i += kSpanThreads) {
      const int id = IdAt(spans_[i].x);
      uint32_t bucket = __umulhi(id * 0x9e3779b1u, buckets);
      int found;
      while ((found = atomicCAS(seen + bucket, -1, id)) >= 0 && found != id)
        bucket = (bucket + 1) % buckets;
      returns |= found == id;
    }
    return __syncthreads_or(returns);
  }

  const SpanParams& p_;
  const int64_t row_;
  const int tokens_;
  const int32_t* const ids_;
  int4* const spans_;
};

}  // namespace jax_fattn::hopper
