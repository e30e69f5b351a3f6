// The warp that takes items from the queue, and looks up their pages.
#pragma once

#include "xla_ffi/kernels/decoding/gather.cuh"
#include "xla_ffi/kernels/decoding/queue.cuh"
#include "xla_ffi/kernels/sm90/decode/shared.cuh"

namespace jax_fattn::hopper::decode {

// Looks pages or octets up in batches, since a load takes longer than a small tile.
INLINE void ListTokens(const Params& p, const Item& item, Shared& shared, PipelineStates& states) {
  constexpr int kPerTile = kKeyTile / 32, kBatchTiles = 16 / kPerTile;
  const Lookup lookup(p, item);
  int first = item.first_key;
#pragma unroll 1
  for (int left = Uniform(item.tiles); left > 0;
       left -= kBatchTiles, first += kBatchTiles * kKeyTile) {
    int pages[kBatchTiles * kPerTile];
#pragma unroll
    for (int i = 0, key = first + Lane(); i < kBatchTiles * kPerTile; ++i, key += 32)
      pages[i] = lookup.EntryOf(key);
#pragma unroll
    for (int tile = 0; tile < kBatchTiles; ++tile) {
      if (tile >= left) break;
      const uint32_t tokens = SharedAddress(shared.tokens, states.tokens.stage()) + 4 * Lane();
      states.tokens.WaitUntilEmpty();
      const int tile_first = Uniform(first) + tile * kKeyTile + Lane();
#pragma unroll
      for (int j = 0; j < kPerTile; ++j)
        StoreInteger(tokens + 128 * j,
                     lookup.TokenOf(tile_first + 32 * j, pages[tile * kPerTile + j]));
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
  ForEachItem(
      p, [](WorkQueue* queue) { return TakeIndex(queue, /*dealt=*/0); },
      [&](const Item& item) { publish(item), ListTokens(p, item, shared, states); });
  publish({-1});
}

}  // namespace jax_fattn::hopper::decode
