// Decides which tiles of keys have their queries split among several items, so that no worker is
// left with a long one while the others idle. Every sequence's warp comes to the same decision.
#ifndef XLA_FFI_HOPPER_BALANCE_CUH_
#define XLA_FFI_HOPPER_BALANCE_CUH_

#include <climits>

#include "xla_ffi/hopper/params.h"
#include "xla_ffi/hopper/warp.cuh"

namespace jax_fattn::hopper {

inline constexpr int kMostParts = 32;
// A step is one tile of queries of one head. An item costs these beside its own, as does a part.
inline constexpr int kItemSteps = 1, kPartSteps = 3;
inline constexpr int kLeastStepsOfPart = 12;

INLINE Extent ExtentOf(const Params& p, int sequence, Side side) {
  const int per_row = p.sequences.per_row;
  return p.sequences.Get(sequence / per_row, sequence % per_row, side);
}

// Otherwise every sequence is taken to fill its row.
INLINE bool IsSorted(const Params& p) {
  const Sequences& all = p.sequences;
  const bool has_lengths = all.lengths[kQuerySide].data || all.lengths[kKeySide].data;
  return all.spans.data || (has_lengths && p.rows <= kMaxSortedSequences);
}

// Deals the sequences to the lanes. Most spans are spare, and those are weeded out by a batch of
// loads that do not wait for each other.
template <typename Visit>
INLINE void ForUsedSequences(const Params& p, const Visit& visit) {
  constexpr int kBatch = 16;
  const RowValues& spans = p.sequences.spans;
  const int per_row = p.sequences.per_row, sequences = p.rows * per_row;
  if (!spans.data) {
    for (int sequence = Lane(); sequence < sequences; sequence += 32) visit(sequence);
    return;
  }
  for (int first = Lane(); first < sequences; first += 32 * kBatch) {
    uint32_t used = 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int sequence = first + 32 * i, inside = min(sequence, sequences - 1);
      const int keys = spans.data[inside / per_row * spans.stride + inside % per_row * 4 + 3];
      used |= ((keys > 0) & (sequence < sequences)) << i;
    }
    for (; used; used &= used - 1) visit(first + 32 * (__ffs(used) - 1));
  }
}

// Of one sequence and one key/value head.
struct Work {
  int tiles;          // Of keys.
  int longest, mean;  // Tiles of queries that see one of them.
  bool is_triangular;
};

INLINE Work WorkOf(const Params& p, int sequence) {
  int queries = p.q_len, keys = p.kv_len;
  if (IsSorted(p)) {
    queries = ExtentOf(p, sequence, kQuerySide).length;
    keys = queries ? ExtentOf(p, sequence, kKeySide).length : 0;
  }
  const int64_t left = p.sequences.left, right = p.sequences.right;
  const int reach = left < 0 || right < 0 ? queries : Clamp(left + right + kKeyTile, 0, queries);
  Work work;
  work.tiles = CeilDiv(keys, kKeyTile);
  work.longest = CeilDiv(reach, kQueryTile);
  work.is_triangular = right >= 0 && (left < 0 || 4 * left >= keys);
  work.mean =
      work.is_triangular ? work.longest - min(work.longest, 2 * work.tiles) / 2 : work.longest;
  return work;
}

// `share` is the mean length, in tiles of queries, that parts are cut to.
INLINE int PartsOf(const Work& work, int share) {
  return work.mean < 2 * share ? 1 : min(work.mean / share, kMostParts);
}

// The queue as one sequence sees it. All but `tail` count for one key/value head.
struct Balance {
  int parts;  // Of each of its tiles.
  int items, items_before;
  int partials, partials_before;
  int tail = 0, tail_parts = 1;  // The queue's last items, and their parts.
};

struct Survey {
  Balance balance;
  int64_t total;
  int greatest_mean;
  int longest, shortest;  // The extremes of all items before any split.
};

// Sequences go in the order of their longest items.
INLINE Survey SurveyFor(const Params& p, int sequence, int share) {
  const Work own = WorkOf(p, sequence);
  const int own_parts = PartsOf(own, share), own_rank = own.longest / own_parts;
  Survey all{{own_parts, 0, 0, 0, 0}, 0, 0, 0, INT_MAX};
  Balance& sums = all.balance;
  const auto add = [&](const Work& work, int parts, int count, int before) {
    const int items = work.tiles * parts, partials = parts > 1 ? items : 0;
    sums.items += count * items, sums.items_before += before * items;
    sums.partials += count * partials, sums.partials_before += before * partials;
    all.total += int64_t{count} * work.tiles * work.mean;
    all.greatest_mean = max(all.greatest_mean, work.mean);
    all.longest = max(all.longest, work.longest);
    all.shortest = min(all.shortest, work.is_triangular ? 0 : work.longest);
  };
  if (!IsSorted(p)) {
    add(own, own_parts, p.rows, sequence);
    return all;
  }
  ForUsedSequences(p, [&](int other) {
    const Work work = WorkOf(p, other);
    if (work.tiles == 0) return;
    const int parts = PartsOf(work, share), rank = parts > 1 ? work.longest / parts : work.longest;
    add(work, parts, 1, rank > own_rank || (rank == own_rank && other < sequence));
  });
  const auto sum = [](int& x) { x = __reduce_add_sync(~0u, x); };
  sum(sums.items), sum(sums.items_before), sum(sums.partials), sum(sums.partials_before);
  all.total = SumOfLanes(all.total);
  all.greatest_mean = __reduce_max_sync(~0u, all.greatest_mean);
  all.longest = __reduce_max_sync(~0u, all.longest);
  all.shortest = __reduce_min_sync(~0u, all.shortest);
  return all;
}

// Items of one length end in waves. Each lane times one way to split those of the last.
INLINE void SplitLastWave(const Params& p, int length, Balance& balance) {
  static_assert(kMostParts == 32);
  const int tail = balance.items * p.kv_heads % p.workers, parts = Lane() + 1;
  const int64_t steps =
      int64_t{CeilDiv(length, parts)} * p.group + (parts > 1 ? kPartSteps : kItemSteps);
  const bool has_room = parts == 1 || tail * parts <= p.most_partials;
  const int time = has_room ? Clamp(CeilDiv(tail * parts, p.workers) * steps, 0, INT_MAX) : INT_MAX;
  balance.tail_parts = __ffs(__ballot_sync(~0u, time == __reduce_min_sync(~0u, time)));
  balance.tail = balance.tail_parts > 1 ? tail : 0;
}

INLINE Balance BalanceFor(const Params& p, int sequence) {
  constexpr int kNoSplit = INT_MAX / 2;
  Survey whole = SurveyFor(p, sequence, kNoSplit);
  if (whole.total == 0 || p.most_partials == 0) return whole.balance;
  if (4 * whole.shortest >= 3 * whole.longest) {
    SplitLastWave(p, whole.longest, whole.balance);
    return whole.balance;
  }
  // No part is shorter than this on average, so they cannot outnumber the partials.
  const int share = Clamp(CeilDiv<int64_t>(whole.total * p.kv_heads, p.most_partials),
                          CeilDiv(kLeastStepsOfPart, p.group), kNoSplit);
  return whole.greatest_mean < 2 * share ? whole.balance : SurveyFor(p, sequence, share).balance;
}

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_HOPPER_BALANCE_CUH_
