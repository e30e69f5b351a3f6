// Decides which tiles of keys have their queries split among several items, so that no worker is
// left with a long one while the others idle. Every sequence's warp comes to the same decision.
#pragma once

#include "xla_ffi/kernels/common/warp.cuh"
#include "xla_ffi/kernels/sm90/backward/params.h"

namespace jax_fattn::hopper::backward {

inline constexpr int kMostSplits = 32;
// A step is one tile of queries of one head. An item costs these beside its own, as does a split.
inline constexpr int kItemSteps = 1, kSplitSteps = 3;

INLINE Extent ExtentOf(const Params& p, int sequence, Side side) {
  const int per_row = p.sequences.per_row;
  return p.sequences.Get(sequence / per_row, sequence % per_row, side);
}

// Otherwise every sequence is taken to fill its row, and to have the first row's band.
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
  for (int first = 0; first < sequences; first += 32 * kBatch) {
    // Rotated, because each row's used spans come first and would all meet the same lanes.
    const auto dealt = [&](int i) { return first + 32 * i + (Lane() + 7 * i) % 32; };
    uint32_t used = 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int inside = min(dealt(i), sequences - 1);
      const int keys = spans.data[inside / per_row * spans.stride + inside % per_row * 4 + 3];
      used |= ((keys > 0) & (dealt(i) < sequences)) << i;
    }
    for (; used; used &= used - 1) visit(dealt(__ffs(used) - 1));
  }
}

// The work of one sequence and one key/value head.
struct Work {
  int tiles;          // Its tiles of keys.
  int longest, mean;  // These count the tiles of queries that see one of them.
  bool is_triangular;
};

template <int kKeyTile>
INLINE Work WorkOf(const Params& p, int sequence) {
  int queries = p.q_len, keys = p.kv_len;
  if (IsSorted(p)) {
    queries = ExtentOf(p, sequence, kQuerySide).length;
    keys = queries ? ExtentOf(p, sequence, kKeySide).length : 0;
  }
  const auto [left, right] =
      p.sequences.BandOf(IsSorted(p) ? sequence / int(p.sequences.per_row) : 0);
  const int reach = Clamp(left + right + kKeyTile, 0, queries);
  Work work;
  work.tiles = CeilDiv(keys, kKeyTile);
  work.longest = CeilDiv(reach, kQueryTile);
  work.is_triangular = right != kOpen && 4 * left >= keys;
  work.mean = work.is_triangular
                  ? work.longest - min(work.longest, kKeyTile / kQueryTile * work.tiles) / 2
                  : work.longest;
  return work;
}

// `share` is the mean length, in tiles of queries, that splits are cut to.
INLINE int SplitsOf(const Work& work, int share) {
  return work.mean < 2 * share ? 1 : min(work.mean / share, kMostSplits);
}

// The queue as one sequence sees it.
struct Balance {
  int splits;  // The splits of each of its tiles.
  // These count for one key/value head.
  int items, items_before;
  int slots, slots_before;
  // These count for all heads: the places of a wave of items that are split, and the splits of
  // each.
  int wave_begin = 0, wave_size = 0, wave_splits = 1;

  INLINE int added_by_wave() const { return wave_size * (wave_splits - 1); }
};

struct Survey {
  Balance balance;
  int64_t total;
  int longest;
  // The count of items that are long and even, and the greatest mean length among the others.
  int long_items, other_mean;
};

// Sequences go in the order of their longest items. An item is long from `long_from` on.
template <int kKeyTile>
INLINE Survey SurveyFor(const Params& p, int sequence, int share, int long_from) {
  const Work own = WorkOf<kKeyTile>(p, sequence);
  const int own_splits = SplitsOf(own, share), own_rank = own.longest / own_splits;
  Survey all{{own_splits, 0, 0, 0, 0}, 0, 0, 0, 0};
  Balance& sums = all.balance;
  const auto add = [&](const Work& work, int splits, int count, int before) {
    const int items = work.tiles * splits, slots = splits > 1 ? items : 0;
    sums.items += count * items, sums.items_before += before * items;
    sums.slots += count * slots, sums.slots_before += before * slots;
    all.total += int64_t{count} * work.tiles * work.mean;
    all.longest = max(all.longest, work.longest);
    if (work.longest >= long_from && !work.is_triangular) {
      all.long_items += count * items;
    } else {
      all.other_mean = max(all.other_mean, work.mean);
    }
  };
  if (!IsSorted(p)) {
    add(own, own_splits, p.rows, sequence);
    return all;
  }
  ForUsedSequences(p, [&](int other) {
    const Work work = WorkOf<kKeyTile>(p, other);
    if (work.tiles == 0) return;
    const int splits = SplitsOf(work, share),
              rank = splits > 1 ? work.longest / splits : work.longest;
    add(work, splits, 1, rank > own_rank || (rank == own_rank && other < sequence));
  });
  const auto sum = [](int& x) { x = __reduce_add_sync(~0u, x); };
  sum(sums.items), sum(sums.items_before), sum(sums.slots), sum(sums.slots_before);
  sum(all.long_items), all.total = SumOfLanes(all.total);
  all.longest = __reduce_max_sync(~0u, all.longest);
  all.other_mean = __reduce_max_sync(~0u, all.other_mean);
  return all;
}

// The long items head the queue, and end in waves. Each lane times one way to split the last.
INLINE Balance SplitLastWave(const Params& p, const Survey& all) {
  const int long_items = all.long_items * p.kv_heads, size = long_items % p.workers;
  const int stride = CeilDiv(p.workers, max(size, 1) * kMostSplits), splits = 1 + Lane() * stride;
  const int64_t steps =
      int64_t{CeilDiv(all.longest, splits)} * p.group + (splits > 1 ? kSplitSteps : kItemSteps);
  // To end before the other items do would gain nothing.
  const int64_t others =
      (all.total * p.kv_heads - int64_t{long_items - size} * all.longest) / p.workers * p.group;
  const int64_t wave = CeilDiv(size * splits, p.workers) * steps;
  const bool has_room = splits == 1 || size * splits <= p.most_slots;
  const int time = has_room ? Clamp(wave > others ? wave : others, 0, kLargestInt) : kLargestInt;
  Balance balance = all.balance;
  balance.wave_splits =
      __reduce_min_sync(~0u, time == __reduce_min_sync(~0u, time) ? splits : kLargestInt);
  if (balance.wave_splits > 1) balance.wave_begin = long_items - size, balance.wave_size = size;
  return balance;
}

template <int kKeyTile>
INLINE Balance BalanceFor(const Params& p, int sequence) {
  constexpr int kNever = kLargestInt / 2;
  Survey all = SurveyFor<kKeyTile>(p, sequence, kNever, kNever);
  if (all.total == 0 || p.most_slots == 0) return all.balance;
  // Where no item is long beside a worker's load, another pass over the sequences would not pay.
  const int64_t total = all.total * p.kv_heads;
  if (IsSorted(p) && int64_t{8} * all.longest * p.workers <= total) return all.balance;

  // A split's overhead matters little where most workers would idle without it.
  const bool is_idle = int64_t{all.longest} * p.workers > 2 * total;
  const int least = CeilDiv(is_idle ? kSplitSteps + 1 : 4 * kSplitSteps, p.group);
  // No split is shorter than this on average, so they cannot outnumber the slots.
  const int share = Clamp(CeilDiv<int64_t>(total, p.most_slots), least, kNever);
  const Band band = p.sequences.BandOf(0);
  if (band.right == kOpen || band.left != kOpen) {  // Causal items are never even.
    all = SurveyFor<kKeyTile>(p, sequence, kNever, all.longest - all.longest / 4);
  }
  if (all.other_mean >= 2 * share) return SurveyFor<kKeyTile>(p, sequence, share, kNever).balance;
  return SplitLastWave(p, all);
}

}  // namespace jax_fattn::hopper::backward
