// The tiles of keys that an item visits, as the producer's lanes see them, a lane for each unit.
// Offsets count from the item's first key.
#pragma once

#include "xla_ffi/kernels/sm90/forward/shared.cuh"

namespace jax_fattn::hopper::forward {

struct Visit {
  int offset;
  uint32_t flags;
  bool leads;  // Now is the time to take the next item.
};

#if HAS_MASK

// Follows the lister.
class Walk {
 public:
  INLINE Walk(const MainParams& params, Shared& shared)
      : params_(params), shared_(shared), states_(shared.list_pipeline) {}

  INLINE void Begin(uint32_t item) { own_ = shared_.masked_units[item % kItemStages] + Lane(); }

  INLINE Visit Next(const Unit&) {
    if (index_ == 0) states_.WaitUntilFull();
    const auto [flags, offset] = shared_.lists[states_.stage()][index_++];
    if (flags & kEndsBatch) states_.ReleaseAsLane(), index_ = 0;
    return {offset, flags >> 8 * Lane() & 0xff, (flags & kLeads) != 0};
  }

  // Writes a step, and arrives at its barrier, which is to wait for `bytes` too.
  INLINE void Announce(const Unit&, const Visit& visit, int, int index, int bytes,
                       Mbarrier full) const {
    shared_.steps[index] = {visit.flags, visit.offset};
    const bool has_bits = visit.flags & kAsksMask && params_.p.mask.bits.data;
    full.ArriveExpectTx(bytes + has_bits * sizeof(StepBits::words));
    if (!has_bits) return;
    TmaLoadMatrix(SharedAddress(shared_.bits, index), params_.bits, own_->place.key + visit.offset,
                  own_->bits_line, own_->bits, full);
  }

 private:
  const MainParams& params_;
  Shared& shared_;
  PipelineState<kListStages> states_;
  const MaskedUnit* own_;
  int index_ = 0;
};

#else

// Visits every tile. An item that sees nothing has one step with no keys, which leaves it zeros.
class Walk {
  // The scheduler takes the next item this many steps before the end: late enough for the blocks
  // that are ahead to get the long ones, and early enough to hide the wait.
  static constexpr int kLeadSteps = 3;

 public:
  INLINE Walk(const MainParams&, Shared& shared) : shared_(shared) {}

  INLINE void Begin(uint32_t) { step_ = 0; }

  INLINE Visit Next(const Unit& unit) {
    const int step = step_++, offset = step * kKeyTile;
    return {offset, offset + kKeyTile >= unit.keys ? kIsLast : 0u,
            step == max(CeilDiv(unit.keys, kKeyTile) - kLeadSteps, 0)};
  }

  INLINE void Announce(const Unit& unit, const Visit& visit, int keys, int index, int bytes,
                       Mbarrier full) const {
    const KeyBounds bounds{unit.edges.From(0, visit.offset), keys};
    const int queries = unit.destination.queries;
    Step& step = shared_.steps[index];
    step.flags = visit.flags | (bounds.Cut(queries) ? kCutsEdges : 0) |
                 (kHasIds && unit.query_ids >= 0 ? kCutsEdges | kComparesIds : 0);
    step.bounds = bounds;
    if (kHasUnitScore) step.offset = visit.offset;
    if (kHasIds) step.tokens = {unit.query_ids, queries, unit.key_ids + visit.offset};
    full.ArriveExpectTx(bytes);
  }

 private:
  Shared& shared_;
  int step_;
};

#endif

}  // namespace jax_fattn::hopper::forward
