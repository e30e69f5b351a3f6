// A variant's configuration, and the rings in shared memory through which its warps hand on work.
#ifndef XLA_FFI_KERNELS_SM90_SERVING_SHARED_CUH_
#define XLA_FFI_KERNELS_SM90_SERVING_SHARED_CUH_

#include "xla_ffi/kernels/common/ring.cuh"
#include "xla_ffi/kernels/common/tile.cuh"
#include "xla_ffi/kernels/sm90/serving/params.h"

namespace jax_fattn::hopper::serving {

using Element = ELEMENT;  // Of the query and the output.
using Stored = STORED;    // Of the cache.
inline constexpr bool kHasCap = HAS_CAP, kHasSlopes = HAS_SLOPES;
inline constexpr bool kKeepsRemainders = KEEPS_REMAINDERS;
inline constexpr bool kSharesPool = SHARES_POOL;  // A value is the start of its key.
inline constexpr Tiling kTiling = {WARPGROUPS, KEY_TILE,    QUERY_SLOTS,
                                   KEY_SLOTS,  VALUE_SLOTS, STORED_SLOTS};
inline constexpr int kWarpgroups = kTiling.warpgroups, kKeyTile = kTiling.keys;
static_assert(kKeyTile == 32 || kKeyTile == 64 || kKeyTile == 128);

// One instruction widens FP8 to float16. But weights have the query's type, whose range may be
// greater, and so must the values.
inline constexpr bool kWidens = kTiling.stored_slots > 0;
#if STORED_SLOTS && !SHARES_POOL
using KeyElement = Float16;
#else
using KeyElement = Element;
#endif

// As they are stored, in words of 16 bytes.
inline constexpr int kQueryWords = HEAD_SIZE / 8, kKeyWords = HEAD_SIZE / (kWidens ? 16 : 8);
inline constexpr int kValueWords = VALUE_SIZE / (kWidens ? 16 : 8);
// As they are multiplied, filled up with zeros.
inline constexpr int kHeadSize = CeilDiv(HEAD_SIZE, 16) * 16;
inline constexpr int kValueSize = CeilDiv(VALUE_SIZE, 16) * 16;

inline constexpr int kItemUnits = kTiling.item_vectors(kValueSize) / kUnitVectors;
inline constexpr int kSharers = kWarpgroups / kItemUnits;  // Warpgroups with the same unit.
inline constexpr int kOwnValueSize = kValueSize / kSharers;
static_assert(kSharers == 1 || kOwnValueSize % kPanelWidth == 0);
static_assert(kTiling.query_slots % kItemUnits == 0, "a slot always serves the same warpgroup");

inline constexpr int kLoadingWarps = 2, kWideningWarps = 4 * kWidens;

// A unit or two of one key/value head, and a run of their keys.
struct Item {
  int32_t tiles;  // Negative when the queue is empty.
  int32_t sequence, row, kv_head;
  int32_t first_query;            // Of the sequence, in its row.
  int32_t first_vector, vectors;  // Among the sequence's.
  int32_t first_key, keys;
  Range band;               // The sequence's first query's, counted from `first_key` like the next.
  int32_t first_new;        // That query's own key.
  int32_t has_sole_reader;  // No other item wants its keys.
  int32_t partial;          // Of its first vector. Negative if the sequence is not split.

  INLINE static int Units(int vectors) { return kItemUnits > 1 && vectors > kUnitVectors ? 2 : 1; }
};
inline constexpr int kItemSlots = 4;
// They cover the time to find the next item. More would take it before another block could.
inline constexpr int kTokenSlots = 384 / kKeyTile;

// An absent ring keeps one slot's barriers, and no memory.
constexpr int AtLeastOne(int slots) { return slots ? slots : 1; }
inline constexpr int kStoredWidth = (kHeadSize > kValueSize ? kHeadSize : kValueSize) / 2;

struct Shared {
  Tiles<kTiling.query_slots, kUnitVectors, kHeadSize> query;
  Tiles<kTiling.key_slots, kKeyTile, kHeadSize> key;
#if !SHARES_POOL
  Tiles<kTiling.value_slots, kKeyTile, kValueSize> value;
#endif
#if STORED_SLOTS
  Tiles<kTiling.stored_slots, kKeyTile, kStoredWidth> stored;
#endif
#if VALUE_SIZE > 256  // See follower.cuh.
  uint4 weights[kKeyTile / 16][128];
  float factors[kUnitVectors];
#endif
  int32_t tokens[kTokenSlots][kKeyTile];  // Where a tile's keys lie in the pool.
  Item items[kItemSlots];
  Ring<kItemSlots> item_ring;
  Ring<kTokenSlots> token_ring;
  Ring<kTiling.query_slots> query_ring;
  Ring<kTiling.key_slots> key_ring;
  Ring<AtLeastOne(kTiling.value_slots)> value_ring;
  Ring<AtLeastOne(kTiling.stored_slots)> stored_ring;
  Ring<1> weight_ring;
};

// Where one warp is in each ring.
struct Cursors {
  INLINE explicit Cursors(Shared& shared)
      : items(shared.item_ring),
        tokens(shared.token_ring),
        queries(shared.query_ring),
        keys(shared.key_ring),
        values(shared.value_ring),
        stored(shared.stored_ring),
        weights(shared.weight_ring) {}

  Cursor<kItemSlots> items;
  Cursor<kTokenSlots> tokens;
  Cursor<kTiling.query_slots> queries;
  Cursor<kTiling.key_slots> keys;
  Cursor<AtLeastOne(kTiling.value_slots)> values;
  Cursor<AtLeastOne(kTiling.stored_slots)> stored;
  Cursor<1> weights;
};

}  // namespace jax_fattn::hopper::serving

#endif  // XLA_FFI_KERNELS_SM90_SERVING_SHARED_CUH_
