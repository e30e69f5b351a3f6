// The main kernel's shared memory: three rings of slots through which its warps hand on work.
#ifndef XLA_FFI_HOPPER_SHARED_CUH_
#define XLA_FFI_HOPPER_SHARED_CUH_

#include "xla_ffi/hopper/wgmma.cuh"

namespace jax_fattn::hopper {

inline constexpr int kHalfTile = kKeyTile / 2;  // The keys of one warpgroup.

template <int kSlots>
struct Ring {
  Barrier full[kSlots], empty[kSlots];

  INLINE void Init(int writers, int readers) {
    for (int slot = 0; slot < kSlots; ++slot) full[slot].Init(writers), empty[slot].Init(readers);
  }
};

// Where one warp is in a ring. Every writer and reader visits every slot, in order.
template <int kSlots>
class Cursor {
 public:
  INLINE explicit Cursor(Ring<kSlots>& ring) : ring_(ring) {}
  INLINE int slot() const { return slot_; }
  INLINE Barrier& full() const { return ring_.full[slot_]; }
  INLINE void WaitUntilFull() const { full().Wait(lap_); }
  INLINE void WaitUntilEmpty() const { ring_.empty[slot_].Wait(lap_ ^ 1); }
  INLINE void Release() { ring_.empty[slot_].ArriveAsWarp(), Advance(); }

  INLINE void Advance() {
    if (++slot_ == kSlots) slot_ = 0, lap_ ^= 1;
  }

 private:
  Ring<kSlots>& ring_;
  int slot_ = 0;
  uint32_t lap_ = 0;
};

template <int kRows, int kHeadSize>
struct alignas(1024) Tile {
  static constexpr int kPanels = kHeadSize / kPanelWidth;
  char panels[kPanels][kRows][kRowBytes];

  INLINE Operand From(int row, int panel = 0) const {
    return {panels[panel][row], kRows * kRowBytes};
  }

  INLINE void Load(const TensorMap& map, int head, int token, int row, Barrier& done) {
#pragma unroll
    for (int i = 0; i < kPanels; ++i)
      LoadPanel(panels[i], map, i * kPanelWidth, head, token, row, done);
  }
};

// How much of a tile of queries sees half a tile of keys.
enum Coverage : int { kNothing, kPart, kPartByIds, kAll };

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

struct ItemHeader {
  int32_t steps;  // Negative when the queue is empty.
  int32_t row, kv_head, first_key, keys, partial;
};

template <int kHeadSize>
struct Shared {
  static constexpr int kKeySlots = kHeadSize == 64 ? 2 : 1;
  static constexpr int kQuerySlots = kHeadSize == 64 ? 5 : 3;
  static constexpr int kDLogitsSlots = kHeadSize == 64 ? 4 : 3;

  Tile<kKeyTile, kHeadSize> key[kKeySlots], value[kKeySlots];
  Tile<kQueryTile, kHeadSize> query[kQuerySlots], dout[kQuerySlots];
  Tile<kKeyTile, kQueryTile> dlogits[kDLogitsSlots];
  Offsets offsets[kQuerySlots][kQueryTile];
  Offsets selectors[2][8];  // One half for the terms of the residual, or for those of delta.
  Step steps[kQuerySlots];
  ItemHeader items[kKeySlots];
  Ring<kKeySlots> key_ring;
  Ring<kQuerySlots> query_ring;
  Ring<kDLogitsSlots> dlogits_ring;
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

#endif  // XLA_FFI_HOPPER_SHARED_CUH_
