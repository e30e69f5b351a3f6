// The warp that takes items from the queue, works out their vectors and keys, and looks up their
// pages.
#pragma once

#include "xla_ffi/kernels/sm90/decode/shared.cuh"
#include "xla_ffi/kernels/sm90/queue.cuh"

namespace jax_fattn::hopper::decode {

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

// Looks pages or octets up in batches, since a load takes longer than a small tile. No entry can
// lead outside the pool.
INLINE void ListTokens(const Params& p, const Item& item, Shared& shared, PipelineStates& states) {
  constexpr int kPerTile = kKeyTile / 32, kBatchTiles = 16 / kPerTile;
#if ASKS_MASK
  const int32_t* entries = item.list;
#else
  const int32_t* entries = p.table.data + item.sequence * p.table.stride;
#endif
  const int end = kIsMasked || p.table.data ? item.first_key + item.keys : 0;
  int first = item.first_key;
#pragma unroll 1
  for (int left = Uniform(item.tiles); left > 0;
       left -= kBatchTiles, first += kBatchTiles * kKeyTile) {
    int pages[kBatchTiles * kPerTile];
#pragma unroll
    for (int i = 0, key = first + Lane(); i < kBatchTiles * kPerTile; ++i, key += 32)
      pages[i] = kIsMasked ? LoadIf(key < end, entries + key / kOctet, 0)
                           : LoadIf(key < end, entries + p.page_size.Quotient(key), item.sequence);
#pragma unroll
    for (int tile = 0; tile < kBatchTiles; ++tile) {
      if (tile >= left) break;
      const uint32_t tokens = SharedAddress(shared.tokens, states.tokens.stage()) + 4 * Lane();
      states.tokens.WaitUntilEmpty();
      const int tile_first = Uniform(first) + tile * kKeyTile + Lane();
#pragma unroll
      for (int j = 0, i = tile * kPerTile; j < kPerTile; ++j, ++i) {
        const int page = min(max(pages[i], 0), p.pages - 1);
        int token = page * p.page_size.value + p.page_size.Remainder(tile_first + 32 * j);
        if (kIsMasked) {
          token = item.row * p.page_size.value + FirstKeyOf(pages[i]) + Lane() % kOctet;
          if (!(pages[i] >> Lane() % kOctet & 1)) token = -1;
        }
        StoreInteger(tokens + 128 * j, token);
      }
      states.tokens.FillAsLane();
    }
  }
}

INLINE void RunScheduler(const Params& p, Shared& shared) {
  GridDepWait();
  GridDepLaunchDependents();
  PipelineStates states(shared);
  const auto publish = [&](const Item& item) {
    states.items.WaitUntilEmpty();
    if (Lane() == 0) shared.items[states.items.stage()] = item;
    states.items.full().ArriveAsWarp();
    states.items.Advance();
  };
  Schedule& schedule = *p.schedule;
  const int many = schedule.queues[0].count, count = schedule.queues[1].count,
            sequences = schedule.sequences;
  const int block = blockIdx.x, in_second = block - schedule.first_blocks;
#pragma unroll 1
  for (int round = 0; round < (many > 0 && many < count ? 2 : 1); ++round) {
    const int queue = (many < count && in_second >= 0) != round;
    const auto next = [&] { return TakeIndex(&schedule.queues[queue], /*dealt=*/0); };
    int place = sequences - 1, index = round ? next() : queue ? many + in_second : block;
    for (; index < (queue ? count : many); index = next()) {
      const Item item = ItemOf(p, FindSequence(p, count - 1 - index, place), count - 1 - index);
      publish(item);
      ListTokens(p, item, shared, states);
    }
  }
  publish({-1});
}

}  // namespace jax_fattn::hopper::decode
