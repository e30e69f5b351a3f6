// Fills the queue of work items. Long items come first, so that the workers finish together, and
// items that run side by side visit the same queries at the same time, so that they meet in L2.
#ifndef XLA_FFI_HOPPER_SCHEDULE_CUH_
#define XLA_FFI_HOPPER_SCHEDULE_CUH_

#include "xla_ffi/hopper/ptx.cuh"

namespace jax_fattn::hopper {

INLINE Extent ExtentOf(const Params& p, int sequence, Side side) {
  const int per_row = p.sequences.per_row;
  return p.sequences.Get(sequence / per_row, sequence % per_row, side);
}

// The item for `size` keys from `first` on, counted within a sequence.
INLINE WorkItem ItemOf(const Params& p, const Extent& queries, const Extent& keys, int first,
                       int size, bool ascends) {
  // Far enough to hide nothing, near enough that no position added to it overflows.
  constexpr int64_t kFar = 1 << 29;
  const Sequences& band = p.sequences;
  const int64_t left = band.left < 0 ? 2 * kFar : band.left,
                right = band.right < 0 ? 2 * kFar : band.right;
  const int64_t diagonal = first - (band.bottom_right ? keys.length - queries.length : 0);

  WorkItem item;
  item.first_key = keys.start + first;
  item.keys = Clamp(keys.length - first, 0, size);
  const int64_t begin = Clamp(diagonal - right, 0, queries.length);
  const int64_t end = item.keys ? Clamp(diagonal + item.keys + left, begin, queries.length) : begin;
  item.first_query = queries.start + begin;
  item.queries = end - begin;
  item.lowest = Clamp(begin - diagonal - left, -kFar, kFar);
  item.highest = Clamp(begin - diagonal + right, -kFar, kFar);

  const int tiles = max(CeilDiv<int>(item.queries, kQueryTile), 1);
  if (band.left >= 0) {
    // Windows overlap. At step t, each is at the tile whose number is t, modulo their length.
    item.start_tile = (tiles - static_cast<int>(begin) / kQueryTile % tiles) % tiles,
    item.tile_step = 1;
  } else if (ascends) {
    // These start one by one as long items end, each just where the earlier ones have got to.
    item.start_tile = 0, item.tile_step = 1;
  } else {
    // Causal items share their last queries.
    item.start_tile = tiles - 1, item.tile_step = -1;
  }
  return item;
}

// The place of an item among those of `heads` heads with `tiles` tiles each. Heads go in sections,
// and a section goes tile by tile.
INLINE int PlaceOf(int head, int heads, int tile, int tiles, int section) {
  // The odd section is the first, since the last decides how evenly the work ends.
  const int end = heads - (heads - 1 - head) / section * section, begin = max(0, end - section);
  return begin * tiles + tile * (end - begin) + head - begin;
}

// Whether any two of a sequence's tokens differ in their ids.
INLINE bool HasSeveralIds(const Params& p, int row, const Extent& queries, const Extent& keys) {
  const int32_t* key_ids = p.ids.data + row * p.ids.stride + keys.start;
  const int32_t* query_ids = p.ids.data + row * p.ids.stride + p.kv_len + queries.start;
  int differences = 0;
#pragma unroll 8
  for (int i = Lane(); i < keys.length; i += 32) differences |= key_ids[i] ^ key_ids[0];
#pragma unroll 8
  for (int i = Lane(); i < queries.length; i += 32) differences |= query_ids[i] ^ key_ids[0];
  return __any_sync(~0u, differences);
}

// One warp's job.
INLINE void ScheduleSequence(const Params& p, int sequence) {
  const int sequences = p.rows * p.sequences.per_row,
            row = sequence / static_cast<int>(p.sequences.per_row);
  const Extent queries = ExtentOf(p, sequence, kQuerySide), keys = ExtentOf(p, sequence, kKeySide);
  const bool is_sorted = p.sequences.spans.data ||
                         (p.sequences.lengths[kKeySide].data && sequences <= kMaxSortedSequences);
  const int tiles = CeilDiv<int>(is_sorted ? keys.length : p.kv_len, kKeyTile);

  int tiles_before = 0, all_tiles = sequences * tiles;
  if (is_sorted && (tiles > 0 || sequence == 0)) {
    all_tiles = 0;
    for (int other = Lane(); other < sequences; other += 32) {
      const int its_tiles = CeilDiv<int>(ExtentOf(p, other, kKeySide).length, kKeyTile);
      all_tiles += its_tiles;
      if (its_tiles > tiles || (its_tiles == tiles && other < sequence)) tiles_before += its_tiles;
    }
    all_tiles = __reduce_add_sync(~0u, all_tiles),
    tiles_before = __reduce_add_sync(~0u, tiles_before);
  }
  const int count = all_tiles * p.kv_heads, first_place = tiles_before * p.kv_heads;
  // Equal items end in waves. If the last would leave most workers idle, its items are halved.
  const bool are_equal = !is_sorted && p.sequences.left < 0 && p.sequences.right < 0;
  const int halved = are_equal && count % p.workers <= p.workers / 2 ? count % p.workers : 0;
  if (sequence == 0 && Lane() == 0) *p.queue = {p.workers, count + halved};
  if (tiles == 0) return;
  const bool compares_ids = p.ids.data && HasSeveralIds(p, row, queries, keys);

  // Causal tiles differ in length. With two in a section for each worker, one that finishes a long
  // tile takes a short one. Of sorted sequences, only the last ones need sections.
  const bool ends_queue = first_place + tiles * p.kv_heads + 2 * p.workers > count;
  // Unsorted rows share sections, so they must agree on this whatever their lengths.
  const bool is_triangular =
      p.sequences.right >= 0 && (p.sequences.left < 0 || 4 * p.sequences.left >= tiles * kKeyTile);
  const bool has_sections = is_triangular && (!is_sorted || ends_queue);
  const int section = has_sections ? max(1, 2 * p.workers / tiles) : 1;
  for (int i = Lane(); i < tiles * p.kv_heads; i += 32) {
    const int tile = i % tiles, head = i / tiles;
    const int place =
        is_sorted ? first_place + PlaceOf(head, p.kv_heads, tile, tiles, section)
                  : PlaceOf(row * p.kv_heads + head, p.rows * p.kv_heads, tile, tiles, section);
    const int parts = place >= count - halved ? 2 : 1, size = kKeyTile / parts;
    for (int part = 0; part < parts; ++part) {
      WorkItem item = ItemOf(p, queries, keys, tile * kKeyTile + part * size, size,
                             has_sections && 2 * tile >= tiles);
      item.row = row, item.kv_head = head, item.compares_ids = compares_ids;
      p.items[place + part * halved] = item;
    }
  }
}

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_HOPPER_SCHEDULE_CUH_
