// Under a mask, the scheduler also lists each item's steps, in batches with a lane for each. That
// leaves the producer as little to do as it has with no mask. Offsets count from the item's first
// key.
#pragma once

#include "xla_ffi/kernels/sm90/forward/shared.cuh"

#if HAS_MASK

namespace jax_fattn::hopper::forward {

class Lister {
  // The producer asks for the next item this many steps before the end.
  static constexpr int kLeadSteps = 6;

 public:
  INLINE Lister(const Mask& mask, Shared& shared, const MaskedUnit* units)
      : mask_(mask),
        shared_(shared),
        units_(units),
        first_(units[0].place.key),
        keys_(units[0].bounds.keys) {}

  INLINE void Run(PipelineState<kListStages>& at) const {
    for (int offset = FirstOffsetFrom(0);;) {
      const int own = offset + Lane() * kKeyTile;
      // An item that sees nothing has one step with no keys, which leaves it zeros.
      bool is_seen = Lane() == 0;
      uint32_t flags = own < keys_ ? FlagsAt(own, is_seen) : kCutsEdges * kOfEveryUnit;
      offset = FirstOffsetFrom(offset + 32 * kKeyTile);
      const uint32_t seen = __ballot_sync(~0u, is_seen);
      const int count = __popc(seen), index = __popc(seen & BitsBelow(Lane()));
      const bool is_last = offset == keys_;
      if (index == count - 1) flags |= kEndsBatch | is_last * kIsLast * kOfEveryUnit;
      if (is_last && index == max(count - kLeadSteps, 0)) flags |= kLeads;
      at.WaitUntilEmpty();
      if (is_seen) shared_.lists[at.stage()][index] = {flags, own};
      at.full().ArriveExpectTx(0), at.Advance();
      if (is_last) return;
    }
  }

 private:
  static constexpr uint32_t kOfEveryUnit = 0x010101;

  INLINE const CellWord* StripOf(const MaskedUnit& unit) const {
    return mask_.cells.Line(unit.cells, unit.place.query >> kStripShift);
  }

  // Finds the first offset in a cell that some unit sees. With none, the count of keys.
  INLINE int FirstOffsetFrom(int offset) const {
    if (offset >= keys_) return keys_;
    const int shift = mask_.cell_shift;
    const int cell = (first_ + offset) >> shift, end = ((first_ + keys_ - 1) >> shift) + 1;
#pragma unroll 1
    for (int first_word = cell / 32; 32 * first_word < end; first_word += 32) {
      const int word = first_word + Lane();
      uint32_t some = 0;
#pragma unroll
      for (int i = 0; i < kWarpgroups; ++i) {
        if (32 * word < end && units_[i].tokens.queries)
          some |= WordOf(StripOf(units_[i]), word).some;
      }
      some &= ~BitsBelow(cell - 32 * word);
      const int found = __reduce_min_sync(~0u, some ? 32 * word + __ffs(some) - 1 : end);
      if (found < end) return max((found << shift) - first_, offset);
    }
    return keys_;
  }

  INLINE uint32_t FlagsAt(int offset, bool& is_seen) const {
    const int keys = min(keys_ - offset, kKeyTile), key = first_ + offset;
    uint32_t all = 0;
#pragma unroll 1
    for (int i = 0; i < kWarpgroups; ++i) {
      const MaskedUnit& unit = units_[i];
      if (unit.tokens.queries == 0) continue;
      uint32_t flags = KeyBounds{unit.bounds.edges.From(0, offset), keys}.Cut(unit.tokens.queries)
                           ? kCutsEdges
                           : 0;
#pragma unroll
      for (int j = 0; j < kStretches; ++j) {
        const int cell = min(key + j * kStripTokens, key + keys - 1) >> mask_.cell_shift;
        const auto [some, full] = CellOf(StripOf(unit), cell);
        is_seen |= some;
        flags |= !some ? kHidesStretch << j : !full ? kAsksMask : 0;
      }
      if (flags & kAsksMask && unit.tokens.first_query >= 0) flags |= kComparesIds;
      all |= flags << 8 * i;
    }
    return all;
  }

  const Mask& mask_;
  Shared& shared_;
  const MaskedUnit* const units_;
  const int first_, keys_;
};

}  // namespace jax_fattn::hopper::forward

#endif
