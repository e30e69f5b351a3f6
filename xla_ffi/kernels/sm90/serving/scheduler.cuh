// The warp that takes items from the queue, works out their vectors and keys, and looks up their
// pages.
#ifndef XLA_FFI_KERNELS_SM90_SERVING_SCHEDULER_CUH_
#define XLA_FFI_KERNELS_SM90_SERVING_SCHEDULER_CUH_

#include "xla_ffi/kernels/common/queue.cuh"
#include "xla_ffi/kernels/sm90/serving/shared.cuh"

namespace jax_fattn::hopper::serving {

// The one with the item that has so many after it. That count only falls, so the search goes on
// from the last one's `place`.
INLINE Planned FindSequence(const Params& p, int items_after, int& place) {
  for (int passed = 32; passed == 32; place -= passed) {
    const int next = place - 1 - Lane();
    passed = __popc(__ballot_sync(~0u, next >= 0 && p.planned[next].items > items_after));
  }
  return p.planned[place];
}

INLINE Item ItemOf(const Params& p, const Planned& own, int items_after) {
  const uint32_t per_head = p.ItemsPerHead(own), per_part = per_head * p.kv_heads;
  const uint32_t index = own.items - 1 - items_after, part = index / per_part;
  // Neighbours read one head's keys, or with few queries, the heads of the same keys. The last
  // vectors see the most, and come first in each section of heads.
  const auto [kv_head, from_end] =
      AtPlace(index % per_part, p.kv_heads, per_head, CeilDiv(3 * gridDim.x, per_head));
  const int number = per_head - 1 - from_end, vectors = own.queries * p.group;
  const Range seen = p.KeysOf(own, number), band = p.FirstBand(own);
  const uint32_t tiles = CeilDiv(seen.end - seen.begin, kKeyTile);
  const int begin = seen.begin + tiles * part / own.parts * kKeyTile;
  const int end = min(seen.begin + int(tiles * (part + 1) / own.parts) * kKeyTile, seen.end);

  Item item;
  item.sequence = own.sequence, item.row = p.RowOf(own), item.kv_head = kv_head;
  item.first_query = own.first_query, item.first_vector = number * p.item_vectors.value;
  item.vectors = min(vectors - item.first_vector, int(p.item_vectors.value));
  item.first_key = begin, item.keys = max(end - begin, 0);
  item.tiles = max(CeilDiv(item.keys, kKeyTile), 1);
  item.band = {band.begin - begin, band.end - begin};
  item.has_sole_reader = per_head == 1;
  item.first_new = own.keys - own.queries - begin;
  const int heads_after = (own.parts - part) * p.kv_heads - kv_head;
  item.partial = own.parts > 1 ? own.partials - heads_after * vectors + item.first_vector : -1;
  return item;
}

// In batches, since a load takes longer than a small tile. No entry can lead outside the pool.
INLINE void ListTokens(const Params& p, const Item& item, Shared& shared, Cursors& at) {
  constexpr int kPerTile = kKeyTile / 32, kBatchTiles = 16 / kPerTile;
  const int32_t* entries = p.table.data + item.sequence * p.table.stride;
  const int end = p.table.data ? item.first_key + item.keys : 0;
  int first = item.first_key;
#pragma unroll 1
  for (int left = Uniform(item.tiles); left > 0;
       left -= kBatchTiles, first += kBatchTiles * kKeyTile) {
    int pages[kBatchTiles * kPerTile];
#pragma unroll
    for (int i = 0, key = first + Lane(); i < kBatchTiles * kPerTile; ++i, key += 32)
      pages[i] = LoadIf(key < end, entries + p.page_size.Quotient(key), item.sequence);
#pragma unroll
    for (int tile = 0; tile < kBatchTiles; ++tile) {
      if (tile >= left) break;
      const uint32_t tokens = SharedAddress(shared.tokens, at.tokens.slot()) + 4 * Lane();
      at.tokens.WaitUntilEmpty();
      const int tile_first = Uniform(first) + tile * kKeyTile + Lane();
#pragma unroll
      for (int j = 0, i = tile * kPerTile; j < kPerTile; ++j, ++i) {
        const int page = min(max(pages[i], 0), p.pages - 1);
        const int token = page * p.page_size.value + p.page_size.Remainder(tile_first + 32 * j);
        StoreInteger(tokens + 128 * j, token);
      }
      at.tokens.FillAsLane();
    }
  }
}

INLINE void Schedule(const Params& p, Shared& shared) {
  WaitForTheLastKernel();
  LetTheNextKernelStart();
  Cursors at(shared);
  const auto publish = [&](const Item& item) {
    at.items.WaitUntilEmpty();
    if (Lane() == 0) shared.items[at.items.slot()] = item;
    at.items.full().ArriveAsWarp();
    at.items.Advance();
  };
  Plan& plan = *p.plan;
  const int many = plan.queues[0].count, count = plan.queues[1].count, sequences = plan.sequences;
  const int block = blockIdx.x, in_second = block - plan.first_blocks;
#pragma unroll 1
  for (int turn = 0; turn < (many > 0 && many < count ? 2 : 1); ++turn) {
    const int queue = (many < count && in_second >= 0) != turn;
    const auto next = [&] { return TakeIndex(&plan.queues[queue], /*dealt=*/0); };
    int place = sequences - 1, index = turn ? next() : queue ? many + in_second : block;
    for (; index < (queue ? count : many); index = next()) {
      const Item item = ItemOf(p, FindSequence(p, count - 1 - index, place), count - 1 - index);
      publish(item);
      ListTokens(p, item, shared, at);
    }
  }
  publish({-1});
}

}  // namespace jax_fattn::hopper::serving

#endif  // XLA_FFI_KERNELS_SM90_SERVING_SCHEDULER_CUH_
