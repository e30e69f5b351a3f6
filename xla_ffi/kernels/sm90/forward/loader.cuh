// The warp that announces each item's steps and loads their tiles, running ahead of the warpgroups.
#ifndef XLA_FFI_KERNELS_SM90_FORWARD_LOADER_CUH_
#define XLA_FFI_KERNELS_SM90_FORWARD_LOADER_CUH_

#include "xla_ffi/kernels/sm90/forward/walk.cuh"

namespace jax_fattn::hopper::forward {

// A lane speaks for each unit, and the others have left.
class Loader {
 public:
  INLINE Loader(const MainParams& params, Shared& shared)
      : params_(params),
        shared_(shared),
        units_(shared.unit_ring),
        at_(shared),
        walk_(params, shared) {}

  INLINE void Run() {
    Prefetch(params_.key), Prefetch(params_.query), Prefetch(params_.value);
    while (true) {
      units_.WaitUntilFull();
      const Unit unit = shared_.units[Lane()];
      if (unit.destination.queries < 0) return LoadQueries(unit);
      Load(unit);
    }
  }

 private:
  INLINE void Load(const Unit& unit) {
    walk_.Begin(at_.items);
    terms_ = shared_.terms + at_.items % kItemSlots * kWarpgroups + Lane();
    for (bool is_first = true;; is_first = false) {
      const Visit visit = walk_.Next(unit);
      const int keys = min(unit.keys - visit.offset, kKeyTile);
      if (visit.leads) units_.ReleaseAsLane();
      LoadKeys(unit, visit, keys);
      // Second, because the previous item may hold on to its queries for longer.
      if (is_first) LoadQueries(unit);
      LoadValues(unit, visit.offset, keys);
      if (visit.flags & kIsLast) return;
    }
  }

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

  INLINE void LoadKeys(const Unit& unit, const Visit& visit, int keys) {
    const int slot = at_.keys.slot();
    Barrier full = at_.keys.full();
    at_.keys.WaitUntilEmpty();
    const int index = slot * kWarpgroups + Lane();
    // The rest of a unit's bias is hidden.
    const int biased = kHasBias && unit.destination.queries > 0 ? max(keys, 0) : 0;
    const int panels = CeilDiv(biased * kBytesOf<Bias>, kRowBytes);
    const int kept_bytes = kHasKeptKeys * CeilDiv(biased, 8) * 16;
    walk_.Announce(unit, visit, keys, index,
                   (Lane() == 0 ? shared_.key.kSlotBytes : 0) + kept_bytes +
                       panels * (kBiasHasLines ? kUnitQueries : 1) * kRowBytes,
                   full);
    if (Lane() == 0)
      shared_.key[slot].LoadClipped(params_.key, unit.kv_head, unit.first_key + visit.offset, keys,
                                    full);
    if (biased) LoadBias(index, terms_->key + visit.offset, panels, kept_bytes, full);
    at_.keys.Advance();
  }

  INLINE void LoadBias(int index, int key, int panels, int kept_bytes, Barrier full) const {
#if HAS_BIAS
#pragma unroll 1
    for (int i = 0; i < panels; ++i) {
      LoadMatrixTile(shared_.bias[index].RowAddress(0, i), params_.bias,
                     key * (kBytesOf<Bias> / 2) + i * kPanelWidth,
                     kBiasHasLines ? terms_->query : 0, terms_->bias, full);
    }
    if (!kHasKeptKeys) return;
    LoadBytes(SharedAddress(shared_.kept_keys, index),
              params_.p.terms.kept_keys.Line(terms_->kept_keys, 0) + key, kept_bytes, full);
#endif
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
  Walk walk_;
  const UnitTerms* terms_;
};

}  // namespace jax_fattn::hopper::forward

#endif  // XLA_FFI_KERNELS_SM90_FORWARD_LOADER_CUH_
