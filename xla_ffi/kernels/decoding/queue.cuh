// Takes items from the schedule's queues, and works out their vectors and keys.
#pragma once

#include "xla_ffi/kernels/common/queue.cuh"
#include "xla_ffi/kernels/decoding/item.cuh"

namespace jax_fattn::decoding {

// The one with the item that has so many after it. That count only falls, so the search goes on
// from the last one's `place`.
INLINE Scheduled FindSequence(const Params& p, int items_after, int& place) {
  for (int passed = 32; passed == 32; place -= passed) {
    const int next = place - 1 - Lane();
    passed = __popc(__ballot_sync(~0u, next >= 0 && p.scheduled[next].items > items_after));
  }
  return p.scheduled[place];
}

INLINE Item ItemOf(const Params& p, Scheduled own, int items_after) {
  constexpr int kSectionWaves = 3;
  const uint32_t per_head = p.ItemsPerHead(own), per_split = per_head * p.kv_heads;
  const uint32_t index = own.items - 1 - items_after, split = index / per_split;
  // Neighbours read one head's keys, or with few queries, the heads of the same keys. The last
  // vectors see the most, and come first in each section of heads.
  const auto [kv_head, from_end] = AtPlace(index % per_split, p.kv_heads, per_head,
                                           CeilDiv(kSectionWaves * gridDim.x, per_head));
  const int number = per_head - 1 - from_end, vectors = own.queries * p.group;
  const int of_all = own.sequence * p.kv_heads + kv_head;
  if (kIsMasked) own.keys = kOctet * __ldcg(p.list_lengths + of_all);
  const Range seen = p.KeysOf(own, number);
  const uint32_t tiles = CeilDiv(seen.end - seen.begin, kKeyTile);
  const int begin = seen.begin + tiles * split / own.splits * kKeyTile;
  const int end = min(seen.begin + int(tiles * (split + 1) / own.splits) * kKeyTile, seen.end);

  Item item;
  item.sequence = own.sequence, item.row = p.RowOf(own), item.kv_head = kv_head;
  item.first_query = own.first_query, item.first_vector = number * p.item_vectors.value;
  item.vectors = min(vectors - item.first_vector, int(p.item_vectors.value));
  item.first_key = begin, item.keys = max(end - begin, 0);
  item.tiles = max(CeilDiv(item.keys, kKeyTile), 1);
  item.edges = p.EdgesOf(own).From(0, begin);
  item.has_sole_reader = per_head == 1;
  item.first_new = own.keys - own.queries - begin;
  const int heads_after = (own.splits - split) * p.kv_heads - kv_head;
  item.slot = own.splits > 1 ? own.slots - heads_after * vectors + item.first_vector : -1;
#if ASKS_MASK
  item.list = p.lists + int64_t{of_all} * p.octets() + begin / kOctet;
  item.first_key = 0;
  item.first_new = p.sequences.Get(item.row, 0, kKeySide).length - own.queries;
#endif
  return item;
}

// Visits the block's items. `take(queue)` gives the next index.
template <typename Take, typename Visit>
INLINE void ForEachItem(const Params& p, const Take& take, const Visit& visit) {
  Schedule& schedule = *p.schedule;
  const int many = schedule.queues[0].count, count = schedule.queues[1].count,
            sequences = schedule.sequences;
  const int block = blockIdx.x, in_second = block - schedule.first_blocks;
#pragma unroll 1
  for (int round = 0; round < (many > 0 && many < count ? 2 : 1); ++round) {
    const int queue = (many < count && in_second >= 0) != round;
    const auto next = [&] { return take(&schedule.queues[queue]); };
    int place = sequences - 1, index = round ? next() : queue ? many + in_second : block;
    for (; index < (queue ? count : many); index = next())
      visit(ItemOf(p, FindSequence(p, count - 1 - index, place), count - 1 - index));
  }
}

}  // namespace jax_fattn::decoding
