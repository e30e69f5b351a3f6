// The main kernel's shared memory: rings of slots through which its warps hand on work.
#ifndef XLA_FFI_KERNELS_SM90_BACKWARD_SHARED_CUH_
#define XLA_FFI_KERNELS_SM90_BACKWARD_SHARED_CUH_

#include "xla_ffi/kernels/common/mask.cuh"
#include "xla_ffi/kernels/common/ring.cuh"
#include "xla_ffi/kernels/common/tile.cuh"
#include "xla_ffi/kernels/sm90/backward/variant.cuh"

namespace jax_fattn::hopper {

inline constexpr int kHalfTile = 64;  // The keys of one warpgroup. A tile has one or two halves.

// How much of a tile of queries sees half a tile of keys. All parts but the last cut its edges.
enum Coverage : int { kNothing, kPart, kPartByIds, kPartByMask, kOnlyByMask, kAll };

struct alignas(16) Edges {
  int32_t lowest, highest;  // As in WorkItem, for this tile.
  int32_t queries, keys;
};

// One tile of queries of one head, against the keys of the current item.
struct Step {
  Edges edges;
  int32_t coverage[2];
  int32_t first_query;  // Counted over all rows.
  int32_t head;
#if STORES_DBIAS
  int32_t row, first_key;
#endif
};

// What a mask adds to a step that asks it.
struct alignas(128) MaskedStep {
  uint16_t bits[kQueryTile / kQueriesPerWord][kKeyTile];
  MaskPlace place;
};

struct ItemHeader {
  int32_t steps;  // Negative when the queue is empty.
  int32_t row, kv_head, first_key, keys, partial;
};

// In 16-bit words, as the TMA copies it. A bias of one line still fills the swizzle's eight.
inline constexpr int kBiasRows = kBiasHasLines ? kQueryTile : 8;
using BiasTile = Tile<kBiasRows, kKeyTile * kBytesOf<Bias> / 2>;

struct Slots {
  int keys, queries, dlogits, bias;

  constexpr bool Fit() const {
    constexpr int kPanelRow = kSizes.panels() * kRowBytes,
                  kRest = 3584 + 512 * kHasKeptKeys + 256 * STORES_DBIAS;
    constexpr int kOfQueries =
        kQueryTile * (kPanelRow + sizeof(Offsets) + kHasDropout * sizeof(DropRecord)) +
        kHasMask * sizeof(MaskedStep);
    return keys * kKeyTile * kPanelRow + queries * kOfQueries + dlogits * kKeyTile * kRowBytes +
               bias * BiasTile::kBytes + kRest + !kHasMask * sizeof(MaskedStep) <=
           kMainSharedBytes;
  }
};

// As many as fit, by the panels of a key and a value, and fewer where terms need the room.
constexpr Slots MostSlots() {
  constexpr Slots kByPanels[] = {{},           {},           {2, 5, 4, 3},
                                 {1, 4, 3, 3}, {1, 3, 3, 3}, {1, 2, 3, 2},
                                 {1, 3, 3, 3}, {1, 2, 3, 2}, {1, 2, 3, 2}};
  constexpr Slots kLimits[] = {{2, 5, 4, 3}, {2, 4, 3, 3}, {2, 3, 3, 3}, {2, 3, 3, 2}, {2, 3, 2, 2},
                               {1, 2, 3, 2}, {1, 2, 3, 1}, {1, 2, 2, 1}, {1, 1, 2, 1}};
  const Slots most = kByPanels[kSizes.panels()];
  const auto least = [](int a, int b) { return a < b ? a : b; };
  for (const Slots& limit : kLimits) {
    const Slots slots{least(most.keys, limit.keys), least(most.queries, limit.queries),
                      least(most.dlogits, limit.dlogits), least(most.bias, limit.bias)};
    if (slots.Fit()) return slots;
  }
  return {};
}
inline constexpr Slots kSlots = MostSlots();
inline constexpr int kTurnSlots = 4;
// A step is read until its dquery is made, so no barrier of its own guards it.
inline constexpr int kStepSlots = 16;
static_assert(kSlots.queries + kSlots.dlogits < kStepSlots);

struct Shared {
  Tiles<kSlots.keys, kKeyTile, kHeadSize> key;
  Tiles<kSlots.keys, kKeyTile, kValueSize> value;
  Tiles<kSlots.queries, kQueryTile, kHeadSize> query;
  Tiles<kSlots.queries, kQueryTile, kValueSize> dout;
  Tiles<kSlots.dlogits, kKeyTile, kQueryTile> dlogits;
#if HAS_BIAS
  Tiles<kSlots.bias, kBiasRows, kKeyTile * kBytesOf<Bias> / 2> bias;
#endif
  Offsets offsets[kSlots.queries][kQueryTile];
  DropRecord drop_records[kSlots.queries][kHasDropout ? kQueryTile : 1];
  uint16_t kept_keys[kSlots.keys][kHasKeptKeys ? kKeyTile : 8];
  Offsets selectors[3][8];  // One half for the terms of each OffsetKind.
  uint32_t findings;        // As Findings::Bits.
  Step steps[kStepSlots];
  ItemHeader items[kSlots.keys];
  Ring<kSlots.keys> key_ring;
  Ring<kSlots.queries> query_ring;
  Ring<kSlots.dlogits> dlogits_ring;
  Ring<kSlots.bias> bias_ring;  // A tile arrives with its queries, so only `empty` is used.
  Ring<kTurnSlots> turn_ring, added_ring;
  int64_t turn_places[kTurnSlots];
  MaskedStep masked_steps[kHasMask ? kSlots.queries : 1];
};

// Where one warp is in each ring.
struct Cursors {
  INLINE explicit Cursors(Shared& shared)
      : keys(shared.key_ring),
        queries(shared.query_ring),
        dlogits(shared.dlogits_ring),
        bias(shared.bias_ring),
        turns(shared.turn_ring),
        added(shared.added_ring),
        shared_(shared) {}

  INLINE Step& step() const { return shared_.steps[steps % kStepSlots]; }

  Cursor<kSlots.keys> keys;
  Cursor<kSlots.queries> queries;
  Cursor<kSlots.dlogits> dlogits;
  Cursor<kSlots.bias> bias;
  Cursor<kTurnSlots> turns, added;
  uint32_t steps = 0;  // Done.

 private:
  Shared& shared_;
};

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_KERNELS_SM90_BACKWARD_SHARED_CUH_
