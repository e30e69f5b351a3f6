// The warp that lists each item's tiles of keys and loads them, running ahead of the warpgroups.
#ifndef XLA_FFI_KERNELS_SM90_FORWARD_LOADER_CUH_
#define XLA_FFI_KERNELS_SM90_FORWARD_LOADER_CUH_

#include "xla_ffi/kernels/sm90/forward/shared.cuh"

namespace jax_fattn::hopper::forward {

// A lane speaks for each unit, and the others have left.
class Loader {
  // The scheduler takes the next item this many steps before the end: late enough for the blocks
  // that are ahead to get the long ones, and early enough to hide the wait.
  static constexpr int kLeadSteps = 3;

 public:
  INLINE Loader(const MainParams& params, Shared& shared)
      : params_(params), shared_(shared), units_(shared.unit_ring), at_(shared) {}

  INLINE void Run() {
    Prefetch(params_.key), Prefetch(params_.query), Prefetch(params_.value);
    while (true) {
      units_.WaitUntilFull();
      const Unit unit = shared_.units[Lane()];
      if (unit.destination.queries < 0) return LoadQueries(unit);
      // An item that sees nothing has one step, which leaves it zeros.
      const int steps = max(CeilDiv(unit.keys, kKeyTile), 1);
      for (int step = 0; step < steps; ++step) {
        if (step == max(steps - kLeadSteps, 0)) units_.ReleaseAsLane();
        const int offset = step * kKeyTile, keys = min(unit.keys - offset, kKeyTile);
        LoadKeys(unit, offset, keys, step == steps - 1);
        // Second, because the previous item may hold on to its queries for longer.
        if (step == 0) LoadQueries(unit);
        LoadValues(unit, offset, keys);
      }
    }
  }

 private:
  INLINE void LoadQueries(const Unit& unit) {
    const int queries = unit.destination.queries;
    Barrier full = at_.queries.full();
    at_.queries.WaitUntilEmpty();
    shared_.destinations[at_.items++ % kDestinationSlots * kWarpgroups + Lane()] = unit.destination;
    full.ArriveExpecting(queries < 0 ? 0 : shared_.query.kSlotBytes);
    if (queries >= 0) {
      shared_.query[at_.queries.slot() * kWarpgroups + Lane()].LoadClipped(
          params_.query, unit.head, unit.first_query, queries, full);
    }
    at_.queries.Advance();
  }

  INLINE void LoadKeys(const Unit& unit, int offset, int keys, bool is_last) {
    const Edges edges{unit.lowest - offset, unit.highest - offset, keys};
    const int queries = unit.destination.queries, slot = at_.keys.slot();
    const bool is_full =
        keys == kKeyTile && edges.lowest + queries <= 1 && edges.highest >= kKeyTile - 1;
    const int partial = kHasIds && unit.to_ids >= 0 ? kIsPartial | kComparesIds
                        : is_full                   ? 0
                                                    : kIsPartial;
    Barrier full = at_.keys.full();
    at_.keys.WaitUntilEmpty();
    Step& step = shared_.steps[slot * kWarpgroups + Lane()];
    step.flags = partial | (is_last ? kIsLast : 0), step.edges = edges;
    if (kHasIds)
      step.tokens = {unit.to_ids + unit.first_query, queries,
                     unit.to_ids + unit.first_key + offset};
    full.ArriveExpecting(Lane() == 0 ? shared_.key.kSlotBytes : 0);
    if (Lane() == 0)
      shared_.key[slot].LoadClipped(params_.key, unit.kv_head, unit.first_key + offset, keys, full);
    at_.keys.Advance();
  }

  // Clipping keeps out what lies past the sequence, which may be NaN that no zero weight would
  // hide.
  INLINE void LoadValues(const Unit& unit, int offset, int keys) {
    Barrier full = at_.values.full();
    if (Lane() == 0) {
      at_.values.WaitUntilEmpty();
      full.ArriveExpecting(shared_.value.kSlotBytes);
      shared_.value[at_.values.slot()].LoadClipped(params_.value, unit.kv_head,
                                                   unit.first_key + offset, keys, full);
    }
    __syncwarp((1 << kWarpgroups) - 1);
    at_.values.Advance();
  }

  const MainParams& params_;
  Shared& shared_;
  Cursor<1> units_;
  Cursors at_;
};

}  // namespace jax_fattn::hopper::forward

#endif  // XLA_FFI_KERNELS_SM90_FORWARD_LOADER_CUH_
