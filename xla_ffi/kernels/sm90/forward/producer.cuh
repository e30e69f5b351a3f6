// The warp that announces each item's steps and loads their tiles, running ahead of the warpgroups.
#pragma once

#include "xla_ffi/kernels/sm90/forward/walk.cuh"

namespace jax_fattn::hopper::forward {

// A lane speaks for each unit, and the others have left.
class Producer {
  static constexpr int kKeyScaleBytes = kHasInt8Logits * sizeof(TileRecords::of_keys);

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
    const int index = states_.items++ % kDestinationStages * kWarpgroups + Lane();
    shared_.destinations[index] = unit.destination;
    constexpr int kScaleBytes = kHasInt8Logits * kUnitQueries * sizeof(eight_bits::QueryScale);
    full.ArriveExpectTx(queries < 0 ? 0 : shared_.query.kStageBytes + kScaleBytes);
    if (queries >= 0) {
      LoadSlice<false>(shared_.query[states_.queries.stage() * kWarpgroups + Lane()], params_.query,
                       unit.head, unit.first_query, queries, full);
#if HAS_INT8_LOGITS
      TmaLoadMatrix(SharedAddress(shared_.query_scales, index), params_.query_scales,
                    4 * score_->query, 0, score_->query_line, full);
#endif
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
                   (Lane() == 0 ? shared_.key.kStageBytes + kKeyScaleBytes : 0) + kept_bytes +
                       panels * (kBiasHasLines ? kUnitQueries : 1) * kRowBytes,
                   full);
    if (Lane() == 0)
      LoadSlice<false>(shared_.key[stage], params_.key, unit.kv_head, unit.first_key + visit.offset,
                       keys, full);
    if (kHasInt8Logits && Lane() == 0) LoadScales(visit.offset, keys, full);
    if (biased) LoadBias(index, score_->key + visit.offset, panels, kept_bytes, full);
    states_.keys.Advance();
  }

  // A step with no keys gets zeros, from outside the map.
  INLINE void LoadScales(int offset, int keys, Mbarrier full) const {
#if HAS_INT8_LOGITS
    const int index = states_.keys.stage_and_phase(), line = keys > 0 ? score_->key_line : -1;
    const int record = (score_->key + offset) / eight_bits::kRecordKeys;
    TmaLoadMatrix(SharedAddress(shared_.records, index), params_.records, 0,
                  record * eight_bits::ScaleRecord::kLines, line, full);
#endif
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
      const int stage = states_.values.stage();
      const auto tile = shared_.Values(stage);
#if HAS_FP8_VALUES
      const int block = score_->key_line * CeilDiv(params_.p.kv_len, kKeyTile) +
                        (score_->key + offset) / kKeyTile;
      full.ArriveExpectTx(kKeyTile * kValueSize);
      TmaLoadMatrix(tile.RowAddress(0), params_.value, 0, 0, keys > 0 ? block : -1, full);
#else
      full.ArriveExpectTx(tile.kBytes);
      LoadSlice<true>(tile, params_.value, unit.kv_head, unit.first_key + offset, keys, full);
#endif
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
