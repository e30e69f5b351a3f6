// The main kernel's shared memory: three rings of slots through which its warps hand on work.
#ifndef XLA_FFI_KERNELS_SM90_BACKWARD_SHARED_CUH_
#define XLA_FFI_KERNELS_SM90_BACKWARD_SHARED_CUH_

#include "xla_ffi/kernels/common/mask.cuh"
#include "xla_ffi/kernels/common/ring.cuh"
#include "xla_ffi/kernels/common/tile.cuh"
#include "xla_ffi/kernels/sm90/backward/params.h"

namespace jax_fattn::hopper {

inline constexpr bool kHasMask = HAS_MASK;
inline constexpr int kHalfTile = kKeyTile / 2;  // The keys of one warpgroup.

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

template <int kHeadSize>
struct Shared {
  static constexpr int kKeySlots = kHeadSize == 64 ? 2 : 1;
  static constexpr int kQuerySlots = kHeadSize == 64 ? 5 : 3;
  static constexpr int kDLogitsSlots = kHeadSize == 64 ? 4 : 3;

  Tiles<kKeySlots, kKeyTile, kHeadSize> key, value;
  Tiles<kQuerySlots, kQueryTile, kHeadSize> query, dout;
  Tiles<kDLogitsSlots, kKeyTile, kQueryTile> dlogits;
  Offsets offsets[kQuerySlots][kQueryTile];
  Offsets selectors[2][8];  // One half for the terms of the residual, or for those of delta.
  Step steps[kQuerySlots];
  ItemHeader items[kKeySlots];
  Ring<kKeySlots> key_ring;
  Ring<kQuerySlots> query_ring;
  Ring<kDLogitsSlots> dlogits_ring;
  MaskedStep masked_steps[kHasMask ? kQuerySlots : 1];
};

// Where one warp is in each ring.
template <int kHeadSize>
struct Cursors {
  INLINE explicit Cursors(Shared<kHeadSize>& shared)
      : keys(shared.key_ring), queries(shared.query_ring), dlogits(shared.dlogits_ring) {}

  Cursor<Shared<kHeadSize>::kKeySlots> keys;
  Cursor<Shared<kHeadSize>::kQuerySlots> queries;
  Cursor<Shared<kHeadSize>::kDLogitsSlots> dlogits;
};

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_KERNELS_SM90_BACKWARD_SHARED_CUH_
