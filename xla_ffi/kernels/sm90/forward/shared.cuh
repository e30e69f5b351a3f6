// A variant's configuration, and the rings in shared memory through which its warps hand on work.
#ifndef XLA_FFI_KERNELS_SM90_FORWARD_SHARED_CUH_
#define XLA_FFI_KERNELS_SM90_FORWARD_SHARED_CUH_

#include "xla_ffi/kernels/common/ring.cuh"
#include "xla_ffi/kernels/common/tile.cuh"
#include "xla_ffi/kernels/sm90/forward/params.h"

namespace jax_fattn::hopper::forward {

using Element = ELEMENT;
inline constexpr int kHeadSize = HEAD_SIZE, kValueSize = VALUE_SIZE;  // Multiples of 16.
inline constexpr bool kHasCap = HAS_CAP, kHasIds = HAS_IDS, kFindsMax = FINDS_MAX;
inline constexpr Tiling kTiling = {WARPGROUPS, KEY_TILE,    QUERY_SLOTS,
                                   KEY_SLOTS,  VALUE_SLOTS, HOLDS_QUERY};
inline constexpr int kWarpgroups = kTiling.warpgroups, kKeyTile = kTiling.keys;

// Where a unit's results go.
struct alignas(16) Destination {
  int32_t vector;   // In `out`, of its first query.
  int32_t scalar;   // In the residual.
  int32_t queries;  // Negative when the queue is empty.
  float sink;
};

// One unit of an item, as the scheduler hands it to the loader. Tokens are counted over all rows.
struct Unit {
  Destination destination;
  int32_t head, first_query;
  int32_t lowest, highest;  // Bounds on a visible key's index less its query's, both from 0.
  // The same in all units of the item.
  int32_t kv_head, first_key, keys;
  int32_t to_ids;  // From a token to its id. Negative if they need not be compared.
};

enum StepFlags { kIsLast = 1, kIsPartial = 2, kComparesIds = 4 };

struct Edges {
  int32_t lowest, highest;  // As in Unit, for this tile.
  int32_t keys;
};

// Places among the ids.
struct Tokens {
  int32_t first_query, queries, first_key;
};

// One tile of keys, as one unit sees it. These are the list that the warpgroups walk.
struct alignas(16) Step {
  int32_t flags;
  Edges edges;
  Tokens tokens;  // Only where ids are compared.
};

// A warpgroup stores an item's results after it has freed the next one's queries.
inline constexpr int kDestinationSlots = 4;
static_assert(kTiling.query_slots + 2 <= kDestinationSlots);

struct Shared {
  Tiles<kTiling.query_slots * kWarpgroups, kUnitQueries, kHeadSize> query;
  Tiles<kTiling.key_slots, kKeyTile, kHeadSize> key;
  Tiles<kTiling.value_slots, kKeyTile, kValueSize> value;
  Ring<1> unit_ring;
  Ring<kTiling.query_slots> query_ring;
  Ring<kTiling.key_slots> key_ring;
  Ring<kTiling.value_slots> value_ring;
  Unit units[kWarpgroups];
  Destination destinations[kDestinationSlots * kWarpgroups];
  Step steps[kTiling.key_slots * kWarpgroups];
};

// Where one warp is in each ring of tiles.
struct Cursors {
  INLINE explicit Cursors(Shared& shared)
      : queries(shared.query_ring), keys(shared.key_ring), values(shared.value_ring) {}

  Cursor<kTiling.query_slots> queries;
  Cursor<kTiling.key_slots> keys;
  Cursor<kTiling.value_slots> values;
  uint32_t items = 0;  // Begun.
};

}  // namespace jax_fattn::hopper::forward

#endif  // XLA_FFI_KERNELS_SM90_FORWARD_SHARED_CUH_
