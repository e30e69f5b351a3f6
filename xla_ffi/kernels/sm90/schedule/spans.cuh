// One block cuts a row into spans. A run of equal ids gets one, but short runs share theirs, and so
// their tiles. If an id comes back, or the spans are too many, the whole row is one. A span with
// several ids is mixed: inside it, the ids are compared.
#pragma once

#include "xla_ffi/kernels/common/block.cuh"
#include "xla_ffi/kernels/sm90/schedule/params.h"

namespace jax_fattn::hopper {

class RowCutter {
  // Short runs share a span if they start in one bucket. Such a span fits a tile of 128.
  static constexpr int kShortRun = 32, kBucket = 128 - kShortRun;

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
    const int count = FindSpans();
    // A bottom-right diagonal follows the row's lengths, not those of a run.
    const bool is_whole = p_.rows.bottom_right || count > p_.capacity || DoesAnIdReturn();
    for (int i = threadIdx.x; i < p_.capacity; i += kSpanThreads) {
      int start = tokens_, end = tokens_;
      if (is_whole && i == 0) start = 0;
      if (!is_whole && i < count) start = spans_[i].x, end = spans_[i].y;
      spans_[i] = {start, max(min(end, queries) - start, 0), start, max(min(end, keys) - start, 0)};
      p_.is_mixed[row_ * p_.capacity + i] = is_whole || IdAt(start) != IdAt(end - 1);
    }
  }

 private:
  INLINE int IdAt(int token) const {
    return token >= 0 && token < tokens_ ? __ldg(ids_ + token) : -1;
  }

  INLINE int share() const { return CeilDiv(tokens_ + 1, kSpanThreads); }

  // Calls `visit(token, before, id)` where the id changes, in the thread's share of the row.
  template <typename Visit>
  INLINE void ForEachChange(const Visit& visit) const {
    const int first = threadIdx.x * share();
#pragma unroll 4
    for (int token = first; token < first + share(); ++token) {
      if (const int before = IdAt(token - 1), id = IdAt(token); id != before)
        visit(token, before, id);
    }
  }

  // Whether the run from `token` on shares a span with the one before. It holds if no id returns.
  INLINE bool Joins(int token, int before, int id) const {
    return (before >= 0) & (id >= 0) & (IdAt(token + kShortRun) != id) &
           (IdAt(token - kShortRun - 1) != before) & (IdAt(token - token % kBucket - 1) != before);
  }

  // Counts them, and leaves the start and the end of each in its place.
  INLINE int FindSpans() const {
    int own = 0, count = 0;
    ForEachChange(
        [&](int token, int before, int id) { own += id >= 0 && !Joins(token, before, id); });
    int begun = SumBeforeThread(own, count);
    if (count > p_.capacity) return count;
    ForEachChange([&](int token, int before, int id) {
      if (Joins(token, before, id)) return;
      if (before >= 0) spans_[begun - 1].y = token;
      if (id >= 0) spans_[begun++].x = token;
    });
    __syncthreads();
    return count;
  }

  INLINE bool DoesAnIdReturn() const {
    int own = 0, runs = 0;
    bool may_fall = false;
    ForEachChange([&](int token, int before, int id) {
      own += id >= 0, may_fall |= id >= 0 && token > 0 && (before < 0 || id < before);
    });
    if (!__syncthreads_or(may_fall)) return false;
    SumBeforeThread(own, runs);

    // A hash set that stays half empty.
    int32_t* seen = p_.seen + row_ * 2 * tokens_;
    const uint32_t buckets = 2 * runs;
    for (int i = threadIdx.x; i < buckets; i += kSpanThreads) seen[i] = -1;
    __syncthreads();
    bool returns = false;
    ForEachChange([&](int, int, int id) {
      if (id < 0 || returns) return;
      uint32_t bucket = __umulhi(id * 0x9e3779b1u, buckets);
      int found;
      while ((found = atomicCAS(seen + bucket, -1, id)) >= 0 && found != id)
        bucket = (bucket + 1) % buckets;
      returns = found == id;
    });
    return __syncthreads_or(returns);
  }

  const SpanParams& p_;
  const int64_t row_;
  const int tokens_;
  const int32_t* const ids_;
  int4* const spans_;
};

}  // namespace jax_fattn::hopper
