// What the configs of both decoding kernels say, and a block's piece of work.
#pragma once

#include "xla_ffi/kernels/attention/bias.cuh"
#include "xla_ffi/kernels/decoding/params.h"

namespace jax_fattn::decoding {

using Stored = STORED;  // The cache has this type.
inline constexpr bool kWidens = kBytesOf<Stored> == 1;
inline constexpr bool kSharesPool = IS_SET(SHARES_POOL);  // A value is the start of its key.
inline constexpr bool kIsMasked = IS_SET(ASKS_MASK);      // Then items walk lists of keys.
inline constexpr int kLaneVectors = IS_SET(HAS_FEW_VECTORS) ? 1 : 2;
inline constexpr int kKeyTile = KEY_TILE;
static_assert(kKeyTile == 32 || kKeyTile == 64 || kKeyTile == 128);

// So many warps in a row have 16 vectors each. Any after them have the same ones again.
#ifdef WARPS
inline constexpr int kUnitWarps = WARPS;
#else
inline constexpr int kUnitWarps = 4;
#endif

// As they are stored. The query and the output are padded to multiples of 8.
inline constexpr int kQueryBytes = HEAD_SIZE * kBytesOf<Element>;
inline constexpr int kKeyBytes = STORED_HEAD_SIZE * kBytesOf<Stored>;
inline constexpr int kValueBytes = STORED_VALUE_SIZE * kBytesOf<Stored>;

INLINE int FirstKeyOf(uint32_t entry) { return (entry >> kOctet) * kOctet; }

// Some vectors of one key/value head, and a run of their keys.
struct Item {
  int32_t tiles;  // It is negative when the queue is empty.
  int32_t sequence, row, kv_head;
  int32_t first_query;            // The first query of the sequence, in its row.
  int32_t first_vector, vectors;  // They count among the sequence's.
  int32_t first_key, keys;  // Under a mask, the first is zero, and the second counts in its list.
  Edges edges;              // They count from the sequence's first query, and from `first_key`.
  int32_t first_new;        // That query's own key, from `first_key` too.
  int32_t has_sole_reader;  // No other item wants its keys.
  int32_t slot;             // The slot of its first vector. Negative if the sequence is not split.
#if ASKS_MASK
  const int32_t* list;  // From its first entry on.
#endif
};

// Gives a vector's index in its item.
INLINE int VectorOfLane(int unit, int second) {
  return unit * kUnitVectors + threadIdx.x / 32 % kUnitWarps * 16 + RowInWarp(second);
}

}  // namespace jax_fattn::decoding
