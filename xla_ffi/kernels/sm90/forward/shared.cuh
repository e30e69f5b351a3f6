// A variant's configuration, and the pipelines in shared memory through which its warps hand on
// work.
#pragma once

#include "xla_ffi/kernels/attention/mask.cuh"
#include "xla_ffi/kernels/sm90/eight_bits/params.h"
#include "xla_ffi/kernels/sm90/forward/params.h"
#include "xla_ffi/kernels/sm90/matrix_tiles.cuh"
#include "xla_ffi/kernels/sm90/partners.cuh"
#include "xla_ffi/kernels/sm90/pipeline.cuh"
#include "xla_ffi/kernels/sm90/term_prefetch.cuh"

namespace jax_fattn::hopper::forward {

inline constexpr bool kHasIds = IS_SET(HAS_IDS) || kHasMask;
inline constexpr Tiling kTiling = {WARPGROUPS, KEY_TILE,     QUERY_STAGES,
                                   KEY_STAGES, VALUE_STAGES, IS_SET(HOLDS_QUERY)};
inline constexpr int kWarpgroups = kTiling.warpgroups, kKeyTile = kTiling.keys;
static_assert(!kKeysAreValues || kTiling.value_stages == kTiling.key_stages);
static_assert(kKeyTile <= 128, "a lane's keys must fit the bits of a word");

// Queries and keys have 8 bits if they were made integers, or if they came as FP8.
inline constexpr bool kHasInt8Logits = IS_SET(HAS_INT8_LOGITS),
                      kHasFp8Values = IS_SET(HAS_FP8_VALUES);
inline constexpr bool kHasFp8Inputs = kBytesOf<Element> == 1;
inline constexpr bool kHasEightBits = kHasInt8Logits || kHasFp8Inputs;
inline constexpr int kKeyWords = kHasEightBits ? kHeadSize / 2 : kHeadSize;  // They have 16 bits.
static_assert(!kHasInt8Logits || kKeyTile % eight_bits::kRecordKeys == 0);
static_assert(!kHasFp8Values || kKeyTile == eight_bits::kBlockKeys);
static_assert(!kHasEightBits || !(kHasAddend || kHasDropout || kFindsMax || kKeepsRemainders ||
                                  kIsSliced || !Transform::kIsLinear));

// An item's first key is a multiple of this. Steps then cut cells only where they cut every lane's
// columns alike, and the TMA can read a bias, and a lane its keys' terms. Scales and
// transposed values come in whole tiles.
inline constexpr int kKeyAlignment = kHasEightBits                          ? kKeyTile
                                     : kHasMask || kHasBias || kHasScoreMod ? 16
                                                                            : 1;

// Where a unit's results go.
struct alignas(16) Destination {
  int32_t vector;   // The place of its first query in `out`. Negative for a split, which has only
                    // `scalar`.
  int32_t scalar;   // Its place in the lse.
  int32_t queries;  // It is negative when the queue is empty.
  float sink;
};

// One unit of an item, as the scheduler hands it to the producer. Tokens are counted over all rows.
struct Unit {
  Destination destination;
  int32_t head, first_query;
  Edges edges;
  int32_t query_ids;  // Its first query's place among the ids. Negative if none are compared.
  // These are the same in all units of the item.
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

// The keys of a tile or of a whole item, and the band's edges among them.
struct KeyBounds {
  Edges edges;
  int32_t keys;

  INLINE KeyBounds OfTileAt(int offset) const {
    return {edges.From(0, offset), min(keys - offset, kKeyTile)};
  }
  INLINE bool Cut(int queries) const {
    return keys < kKeyTile || edges.HideSome(queries, kKeyTile);
  }
};

// Places among the ids.
struct Tokens {
  int32_t first_query, queries, first_key;
};

// Stages for what the warps share of a unit for as long as it runs. Six leave a masked
// kernel room for the ones of its sums.
inline constexpr int kItemStages = kHasMask && kKeepsRemainders ? 6 : 8;
static_assert(kTiling.query_stages + 3 <= kItemStages);

inline constexpr bool kHasUnitScore =
    kHasAddend || kHasDropout || kHasScales || kHasMaskMod || kHasEightBits;

struct UnitScore {
  int32_t query, key;  // The first ones, in their row.
  Seeds seeds;
  int32_t position;  // The position of that query, among the keys.
  float slope;
  int32_t bias, kept_keys;  // The indices of its head's matrices.
#if HAS_SCALES
  float scale;
#endif
#if defined(SCORE_MOD) || defined(MASK_MOD)
  int32_t row, head;
#endif
#if HAS_INT8_LOGITS || HAS_FP8_VALUES
  int32_t query_line, key_line;  // Its head and its key/value head, counted over all rows.
  float dot_scale, value_scale;  // Either may be negative.
#endif
};

using Place = LanePlace<WgmmaLayout<kQuerySide, 1 + (kHasMask || IS_SET(HAS_ALIGNED_KEYS))>>;

// `unit` is the address of a UnitScore, and `offset` that of a Step.
INLINE Place PlaceOfLane(uint32_t unit, int offset) {
#if defined(SCORE_MOD) || defined(MASK_MOD)
  return {READ_FIELD(UnitScore, row, unit), READ_FIELD(UnitScore, head, unit),
          READ_FIELD(UnitScore, query, unit) + QueryOfLane(0),
          READ_FIELD(UnitScore, key, unit) + offset + ColumnOfLane(0)};
#else
  return {};
#endif
}

#if HAS_MASK

// All as of its first key.
struct MaskedUnit {
  KeyBounds bounds;
  Tokens tokens;
  MaskPlace place;
  int32_t cells, bits;  // The indices of its head's matrices.
  int32_t bits_line;
};
inline constexpr int kListStages = 2;

// A step is one tile of keys. As the lister gives it, it has a byte of flags for each unit, and
// then these.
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
  KeyBounds bounds;
  Tokens tokens;   // They are set only where ids are compared.
  int32_t offset;  // It is set only with a UnitScore.
};

#endif

// A warpgroup stores an item's results after it has freed the next one's queries.
inline constexpr int kDestinationStages = 4;
static_assert(kTiling.query_stages + 2 <= kDestinationStages);

struct alignas(128) TileRecords {
  eight_bits::ScaleRecord of_keys[CeilDiv(kKeyTile, eight_bits::kRecordKeys)];
};

struct Shared {
  Tiles<kTiling.query_stages * kWarpgroups, kUnitQueries, kKeyWords> query;
  Tiles<kTiling.key_stages, kKeyTile, kKeyWords> key;
#if HAS_FP8_VALUES
  // They are transposed. Eight rows of ones follow, whose product sums the weights.
  Tiles<kTiling.value_stages, kValueSize + 8, kKeyTile / 2> value;
#elif !SHARES_POOL
  Tiles<kTiling.value_stages, kKeyTile, kValueSize> value;
#endif
#if HAS_INT8_LOGITS
  eight_bits::QueryScale query_scales[kDestinationStages * kWarpgroups][kUnitQueries];
  // A stage has one for each phase, so that it can be freed before they are read.
  TileRecords records[2 * kTiling.key_stages];
  uint32_t full_bytes[32];  // These are the constants of the product that makes integers positive.
#endif
#ifdef BIAS
  BiasTiles<kTiling.key_stages * kWarpgroups, kKeyTile> bias;
  uint16_t kept_keys[kTiling.key_stages * kWarpgroups][BitColumns(kKeyTile)];
#endif
#if HAS_PARTNER
  Exchanges<kWarpgroups, kKeyTile> exchanges;
  Mailbox mailbox;
#endif
  Pipeline<1> unit_pipeline;
  Pipeline<kTiling.query_stages> query_pipeline;
  Pipeline<kTiling.key_stages> key_pipeline;
  Pipeline<kTiling.value_stages> value_pipeline;
  Unit units[kWarpgroups];
  Destination destinations[kDestinationStages * kWarpgroups];
  Step steps[kTiling.key_stages * kWarpgroups];
  UnitScore scores[kHasUnitScore ? kItemStages * kWarpgroups : 1];
#ifdef SCORE_MOD
  PrefetchedWords prefetched[kWarpgroups];
#endif
#if HAS_MASK
  Pipeline<kListStages> list_pipeline;
  Step lists[kListStages][32];
  MaskedUnit masked_units[kItemStages][kWarpgroups];
  StepBits bits[kTiling.key_stages * kWarpgroups];
#endif

#if SHARES_POOL
  // A stage of keys is then freed only once it has served as values too.
  INLINE auto Values(int stage) const { return key[stage]; }
  INLINE auto& ValuePipeline() { return key_pipeline; }
#else
  INLINE auto Values(int stage) const { return value[stage]; }
  INLINE auto& ValuePipeline() { return value_pipeline; }
#endif
};

// Where one warp is in each pipeline of tiles.
struct PipelineStates {
  INLINE explicit PipelineStates(Shared& shared)
      : queries(shared.query_pipeline), keys(shared.key_pipeline), values(shared.ValuePipeline()) {}

  PipelineState<kTiling.query_stages> queries;
  PipelineState<kTiling.key_stages> keys;
  PipelineState<kTiling.value_stages> values;
  uint32_t items = 0;  // So many items have begun.
};

}  // namespace jax_fattn::hopper::forward
