// A variant's configuration, and the rings in shared memory through which its warps hand on work.
#ifndef XLA_FFI_KERNELS_SM90_FORWARD_SHARED_CUH_
#define XLA_FFI_KERNELS_SM90_FORWARD_SHARED_CUH_

#include "xla_ffi/kernels/common/mask.cuh"
#include "xla_ffi/kernels/common/matrix_tiles.cuh"
#include "xla_ffi/kernels/common/ring.cuh"
#include "xla_ffi/kernels/sm90/forward/params.h"

namespace jax_fattn::hopper::forward {

using Element = ELEMENT;
inline constexpr int kHeadSize = HEAD_SIZE, kValueSize = VALUE_SIZE;  // Multiples of 16.
inline constexpr bool kHasCap = HAS_CAP, kFindsMax = FINDS_MAX;
inline constexpr bool kKeepsRemainders = KEEPS_REMAINDERS;
inline constexpr bool kHasMask = HAS_MASK, kHasIds = HAS_IDS || HAS_MASK;
inline constexpr Tiling kTiling = {WARPGROUPS, KEY_TILE,    QUERY_SLOTS,
                                   KEY_SLOTS,  VALUE_SLOTS, HOLDS_QUERY};
inline constexpr int kWarpgroups = kTiling.warpgroups, kKeyTile = kTiling.keys;
static_assert(kKeyTile <= 128, "a lane's keys must fit the bits of a word");

// Where a unit's results go.
struct alignas(16) Destination {
  int32_t vector;   // In `out`, of its first query. Negative for a part, which has only `scalar`.
  int32_t scalar;   // In the residual.
  int32_t queries;  // Negative when the queue is empty.
  float sink;
};

// One unit of an item, as the scheduler hands it to the loader. Tokens are counted over all rows.
struct Unit {
  Destination destination;
  int32_t head, first_query;
  int32_t lowest, highest;  // Bounds on a visible key's index less its query's, both from 0.
  int32_t query_ids;        // Its first query's place among the ids. Negative if none are compared.
  // The same in all units of the item.
  int32_t kv_head, first_key, keys, key_ids;
};

// A step with any flag but the first is partial.
enum StepFlags : uint32_t {
  kIsLast = 1,
  kCutsEdges = 2,
  kComparesIds = 4,
  kAsksMask = 8,
  kHidesStretch = 16,  // And the next bits: the stretch lies in an empty cell.
};
// The aligned stretches of 64 keys that a tile can touch, since it starts at a multiple of 16.
inline constexpr int kStretches = CeilDiv(kKeyTile - 16, kStripTokens) + 1;

struct Edges {
  int32_t lowest, highest;  // As in Unit, for this tile.
  int32_t keys;

  INLINE bool Cut(int queries) const {
    return keys < kKeyTile || lowest + queries > 1 || highest < kKeyTile - 1;
  }
};

// Places among the ids.
struct Tokens {
  int32_t first_query, queries, first_key;
};

// Slots for what the warps share of a unit for as long as it runs. Six leave a masked
// kernel room for the ones of its sums.
inline constexpr int kItemSlots = kHasMask && kKeepsRemainders ? 6 : 8;
static_assert(kTiling.query_slots + 3 <= kItemSlots);

inline constexpr bool kHasTerms = kHasAddend || kHasDropout || kHasScales;

struct UnitTerms {
  int32_t query, key;  // The first ones, in their row.
  Seeds seeds;
  int32_t position;  // Of that query, among the keys.
  float slope;
  int32_t bias, kept_keys;  // The indices of its head's matrices.
#if HAS_SCALES
  float scale;
#endif
};

#if HAS_MASK

// All as of its first key.
struct MaskedUnit {
  int32_t lowest, highest, keys;
  Tokens tokens;
  MaskPlace place;
  int32_t cells, bits;  // The indices of its head's matrices.
  int32_t bits_line;
};
inline constexpr int kListSlots = 2;

// One tile of keys. As the lister gives it, it has a byte of flags for each unit, and then these.
enum ListFlags : uint32_t { kEndsBatch = 1 << 24, kLeads = 1 << 25 };
static_assert(kWarpgroups <= 3, "a fourth unit's flags would be taken for these, and hang");
struct alignas(8) Step {
  uint32_t flags;
  int32_t offset;
};

// They are read 32 keys at a time.
struct alignas(128) StepBits {
  uint16_t words[kUnitQueries / kQueriesPerWord][BitColumns(kKeyTile)];
};

#else

// One tile of keys, as one unit sees it. These are the list that the warpgroups walk.
struct alignas(16) Step {
  uint32_t flags;
  Edges edges;
  Tokens tokens;   // Only where ids are compared.
  int32_t offset;  // Only with terms.
};

#endif

// A warpgroup stores an item's results after it has freed the next one's queries.
inline constexpr int kDestinationSlots = 4;
static_assert(kTiling.query_slots + 2 <= kDestinationSlots);

struct Shared {
  Tiles<kTiling.query_slots * kWarpgroups, kUnitQueries, kHeadSize> query;
  Tiles<kTiling.key_slots, kKeyTile, kHeadSize> key;
  Tiles<kTiling.value_slots, kKeyTile, kValueSize> value;
#if HAS_BIAS
  BiasTiles<kTiling.key_slots * kWarpgroups, kKeyTile> bias;
  uint16_t kept_keys[kTiling.key_slots * kWarpgroups][BitColumns(kKeyTile)];
#endif
  Ring<1> unit_ring;
  Ring<kTiling.query_slots> query_ring;
  Ring<kTiling.key_slots> key_ring;
  Ring<kTiling.value_slots> value_ring;
  Unit units[kWarpgroups];
  Destination destinations[kDestinationSlots * kWarpgroups];
  Step steps[kTiling.key_slots * kWarpgroups];
  UnitTerms terms[kHasTerms ? kItemSlots * kWarpgroups : 1];
#if HAS_MASK
  Ring<kListSlots> list_ring;
  Step lists[kListSlots][32];
  MaskedUnit masked_units[kItemSlots][kWarpgroups];
  StepBits bits[kTiling.key_slots * kWarpgroups];
#endif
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
