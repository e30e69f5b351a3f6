// The warp that announces each item's steps and loads their tiles, running ahead of the warpgroups.
#pragma once

#include "xla_ffi/kernels/sm90/forward/walk.cuh"

namespace jax_fattn::hopper::forward {

// A lane speaks for each unit, and the others have left.
class Producer {
 public:
  INLINE Producer(const MainParams& params, Shared& shared)
      : params_(params),
        shared_(shared),
        units_(shared.unit_pipeline),
        states_(shared),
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
    walk_.Begin(states_.items);
    score_ = shared_.scores + states_.items % kItemStages * kWarpgroups + Lane();
    for (bool is_first = true;; is_first = false) {
      const Visit visit = walk_.Next(unit);
      const int keys = min(unit.keys - visit.offset, kKeyTile);
      if (visit.leads) units_.ReleaseAsLane();
      LoadKeys(unit, visit, keys);
      // Second, because the previous item may hold on to its queries for longer.
      if (is_first) LoadQueries(unit);
      if (!kKeysAreValues) LoadValues(unit, visit.offset, keys);
      if (visit.flags & kIsLast) return;
    }
  }

  INLINE void LoadQueries(const Unit& unit) {
    const int queries = unit.destination.queries;
    Mbarrier full = states_.queries.full();
    states_.queries.WaitUntilEmpty();
    shared_.destinations[states_.items++ % kDestinationStages * kWarpgroups + Lane()] =
        unit.destination;
    full.ArriveExpectTx(queries < 0 ? 0 : shared_.query.kStageBytes);
    if (queries >= 0) {
      LoadSlice<false>(shared_.query[states_.queries.stage() * kWarpgroups + Lane()], params_.query,
                       unit.head, unit.first_query, queries, full);
    }
    states_.queries.Advance();
  }

  INLINE void LoadKeys(const Unit& unit, const Visit& visit, int keys) {
    const int stage = states_.keys.stage();
    Mbarrier full = states_.keys.full();
    states_.keys.WaitUntilEmpty();
    const int index = stage * kWarpgroups + Lane();
    // The rest of a unit's bias is hidden.
    const int biased = kHasBias && unit.destination.queries > 0 ? max(keys, 0) : 0;
    const int panels = CeilDiv(biased * kBytesOf<Bias>, kRowBytes);
    const int kept_bytes = kHasKeptKeys * CeilDiv(biased, 8) * 16;
    walk_.Announce(unit, visit, keys, index,
                   (Lane() == 0 ? shared_.key.kStageBytes : 0) + kept_bytes +
                       panels * (kBiasHasLines ? kUnitQueries : 1) * kRowBytes,
                   full);
    if (Lane() == 0)
      LoadSlice<false>(shared_.key[stage], params_.key, unit.kv_head, unit.first_key + visit.offset,
                       keys, full);
    if (biased) LoadBias(index, score_->key + visit.offset, panels, kept_bytes, full);
    states_.keys.Advance();
  }

  INLINE void LoadBias(int index, int key, int panels, int kept_bytes, Mbarrier full) const {
#ifdef BIAS
#pragma unroll 1
    for (int i = 0; i < panels; ++i) {
      TmaLoadMatrix(shared_.bias[index].RowAddress(0, i), params_.bias,
                    key * (kBytesOf<Bias> / 2) + i * kPanelWidth, kBiasHasLines ? score_->query : 0,
                    score_->bias, full);
    }
    if (!kHasKeptKeys) return;
    BulkLoad(SharedAddress(shared_.kept_keys, index),
             params_.p.score.kept_keys.Line(score_->kept_keys, 0) + key, kept_bytes, full);
#endif
  }

  // Clipping keeps out what lies past the sequence, which may be NaN that no zero weight would
  // hide.
  INLINE void LoadValues(const Unit& unit, int offset, int keys) {
    Mbarrier full = states_.values.full();
    if (Lane() == 0) {
      states_.values.WaitUntilEmpty();
      full.ArriveExpectTx(Tile<kKeyTile, kValueSize>::kBytes);
      LoadSlice<true>(shared_.Values(states_.values.stage()), params_.value, unit.kv_head,
                      unit.first_key + offset, keys, full);
    }
    __syncwarp((1 << kWarpgroups) - 1);
    states_.values.Advance();
  }

  const MainParams& params_;
  Shared& shared_;
  PipelineState<1> units_;
  PipelineStates states_;
  Walk walk_;
  const UnitScore* score_;
};

}  // namespace jax_fattn::hopper::forward
