// Fills the queue of work items. Long items come first, so that the workers finish together, and
// items that run side by side visit the same queries at the same time, so that they meet in L2.
#pragma once

#include "xla_ffi/kernels/sm90/backward/balance.cuh"

namespace jax_fattn::hopper::backward {

// The item for the keys from `first` on, counted within a sequence, and one split of their queries.
template <int kKeyTile, bool kIsOrdered>
INLINE WorkItem ItemOf(const Params& p, int row, const Extent& queries, const Extent& keys,
                       int first, int split, int splits, bool ascends) {
  const auto [left, right] = p.sequences.BandOf(row);
  const Edges edges = p.sequences.EdgesOf(row, queries.length, keys.length).From(0, first);
  WorkItem item;
  item.first_key = keys.start + first;
  item.keys = Clamp(keys.length - first, 0, kKeyTile);
  const int seen_from = Clamp(edges.QueriesOf(0).begin, 0, queries.length);
  const int all_end = item.keys && left + right >= 0
                          ? Clamp(edges.QueriesOf(item.keys - 1).end, seen_from, queries.length)
                          : seen_from;
  // Items that take turns must cut the queries alike.
  const int all_begin = kIsOrdered && all_end > seen_from ? seen_from & -kQueryTile : seen_from;
  const int all_tiles = CeilDiv(all_end - all_begin, kQueryTile);
  const int begin = all_begin + all_tiles * split / splits * kQueryTile;
  const int end = min(all_begin + all_tiles * (split + 1) / splits * kQueryTile, all_end);
  item.first_query = queries.start + begin;
  item.queries = end - begin;
  item.edges = edges.From(begin, 0);

  const int tiles = max(CeilDiv<int>(item.queries, kQueryTile), 1);
  const bool is_narrow = left != kOpen && 4 * left < keys.length;
  item.is_in_series = kIsOrdered && is_narrow;
  constexpr int kDriftingSteps = 512;
  item.joins_others =
      left == kOpen && right == kOpen && splits == 1 && tiles > kDriftingSteps / p.group;
  if (kIsOrdered) {
    // So an item reaches each tile after the one before it: in a window, two steps after.
    item.start_tile = tiles - 1, item.tile_step = -1;
  } else if (is_narrow || (left != kOpen && all_end < queries.length)) {
    // Windows overlap. At step t, each is at the tile whose number is t, modulo their length.
    item.start_tile = (tiles - begin / kQueryTile % tiles) % tiles, item.tile_step = 1;
  } else if (ascends) {
    // These start one by one as long items end, each just where the earlier ones have got to.
    item.start_tile = 0, item.tile_step = 1;
  } else {
    // Causal items share their last queries.
    item.start_tile = tiles - 1, item.tile_step = -1;
  }
  return item;
}

// Gives a tile's number within its sequence.
template <int kKeyTile>
INLINE int NumberOfTile(const Params& p, int row, int first_key) {
  const int sequence = p.sequences.IndexAt(row, first_key, kKeySide);
  return (first_key - p.sequences.Get(row, sequence, kKeySide).start) / kKeyTile;
}

// How many earlier tiles of keys visit a tile of queries, whose first sees from key `lowest` of
// this tile on.
template <int kKeyTile>
INLINE int TicketInBand(int tile, int lowest) {
  return min(tile, CeilDiv(max(-lowest, 0), kKeyTile));
}

// One warp lists a sequence's items.
template <int kKeyTile, bool kIsOrdered>
INLINE void ScheduleSequence(const Params& p, int sequence) {
  const Work own = WorkOf<kKeyTile>(p, sequence);
  if (own.tiles == 0 && sequence > 0) return;
  const Balance balance = BalanceFor<kKeyTile>(p, sequence);
  const int count = balance.items * p.kv_heads;
  if (sequence == 0 && Lane() == 0) {
    *p.queue = {0, count + balance.added_by_wave(),
                balance.slots * p.kv_heads + balance.wave_size * balance.wave_splits};
  }
  if (own.tiles == 0) return;
  const int row = sequence / static_cast<int>(p.sequences.per_row);
  const Extent queries = ExtentOf(p, sequence, kQuerySide), keys = ExtentOf(p, sequence, kKeySide);
  const bool compares_ids = p.is_mixed && p.is_mixed[sequence];

  // Causal tiles differ in length. With two in a section for each worker, one that finishes a long
  // tile takes a short one. Of sorted sequences, only the last ones need sections.
  const bool is_sorted = IsSorted(p);
  const int per_head = own.tiles * balance.splits, first_place = balance.items_before * p.kv_heads;
  const bool ends_queue = first_place + per_head * p.kv_heads + 2 * p.workers > count;
  // The items of a window start at all its places at once, and so need L2 for one head.
  const bool fits_cache = 4 * p.sequences.BandOf(is_sorted ? row : 0).left >=
                              3 * (is_sorted ? keys.length : p.kv_len) ||
                          count <= 3 * p.workers;
  const bool has_sections = own.is_triangular && fits_cache && (!is_sorted || ends_queue);
  const int least_section =
      kIsOrdered ? OrderedSection(p.workers, int64_t{own.mean / balance.splits} * p.group) : 1;
  const int section = max(least_section, has_sections ? 2 * p.workers / per_head : 1);
  for (int i = Lane(); i < per_head * p.kv_heads; i += 32) {
    const int index = i % per_head, head = i / per_head, tile = index / balance.splits;
    const int place = is_sorted
                          ? first_place + PlaceOf(head, p.kv_heads, index, per_head, section)
                          : PlaceOf(p.goes_by_rows ? head * p.rows + row : row * p.kv_heads + head,
                                    p.rows * p.kv_heads, index, per_head, section);
    const auto add = [&](int position, int split, int splits, int slot) {
      WorkItem item = ItemOf<kKeyTile, kIsOrdered>(p, row, queries, keys, tile * kKeyTile, split,
                                                   splits, has_sections && 2 * tile >= own.tiles);
      item.row = row, item.kv_head = head, item.compares_ids = compares_ids;
      item.slot = splits > 1 ? slot : -1;
      p.items[position] = item;
      if (splits > 1) p.slots[slot] = {row, head, item.first_key, item.keys, split, splits};
    };
    const int in_wave = place - balance.wave_begin;
    if (in_wave >= 0 && in_wave < balance.wave_size) {
      for (int split = 0, splits = balance.wave_splits; split < splits; ++split) {
        const int slot = in_wave * splits + split;
        add(kIsOrdered ? balance.wave_begin + slot : place + split * balance.wave_size, split,
            splits, slot);
      }
    } else {
      add(place + (in_wave < 0 ? 0 : balance.added_by_wave()), index % balance.splits,
          balance.splits, balance.slots_before * p.kv_heads + i);
    }
  }
}

}  // namespace jax_fattn::hopper::backward
