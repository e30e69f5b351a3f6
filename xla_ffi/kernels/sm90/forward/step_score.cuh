// A step's score and dropout, as a consumer applies them.
#pragma once

#include "xla_ffi/kernels/sm90/forward/visibility.cuh"

namespace jax_fattn::hopper::forward {

// Where a score_mod's terms are, for the first step of a unit.
struct UnitTerms {
  // `unit` is the address of a UnitScore.
  INLINE void Read(const Params& p, uint32_t unit) {
    place = PlaceOfLane(unit, 0), terms = {p.score.mod, place.row, place.head};
  }

  Place place;
  mod::HeadTerms terms = {};
};

class StepScore {
 public:
  INLINE StepScore(const Params& p, const UnitTerms& unit) : p_(p), score_(p.score), unit_(unit) {}

  // `unit` is the address of a UnitScore, and `step` that of a Step.
  INLINE void Read(uint32_t unit, uint32_t step) {
    const int query = READ_FIELD(UnitScore, query, unit);
    const int key = READ_FIELD(UnitScore, key, unit) + READ_FIELD(Step, offset, step);
    if constexpr (kHasSlopes) {
      distance_ = READ_FIELD(UnitScore, position, unit) + QueryOfLane(0) - key - ColumnOfLane(0);
      slope_ = READ_FIELD(UnitScore, slope, unit);
    }
    if (kHasScoreMod) unit_.place.key += READ_FIELD(Step, offset, step);
    if (kHasDropout) words_.Find(READ_FIELD(UnitScore, seeds, unit), query, key);
#if HAS_SCALES
    score_ = Score(p_.score, READ_FIELD(UnitScore, scale, unit));
#endif
  }

  // The first warp does this for its warpgroup. The next step nearly always has the next keys.
  INLINE void PrefetchNextTerms(uint32_t words_address) const {
    PrefetchTerms<kByKey, kUnitQueries, kKeyTile>(
        threadIdx.x / 32 % 4 == 0, unit_.terms, unit_.place.query - RowInWarp(0),
        unit_.place.key - ColumnOfLane(0) + kKeyTile, words_address);
  }

  INLINE float scale() const { return score_.scale(); }

  // ALiBi may rise so much within a tile that most tiles would outgrow the softmax's reference.
  INLINE bool IsSteep() const {
    constexpr float kSteepRise = 6;
    return kHasSlopes && slope_ * kKeyTile > kSteepRise;
  }

  // `index` is that of the step's stage for this unit.
  INLINE void Apply(Logits& logits, const Shared& shared, int index) const {
    const auto pair = [&](int second, int j) { return unit_.place.At(unit_.terms, second, j); };
#ifdef BIAS
    MakeLogits(logits, score_, shared.bias[index], SharedAddress(shared.kept_keys, index), slope_,
               distance_, pair);
#else
    MakeLogits(logits, score_, Tile<8, kKeyTile>(0), 0, slope_, distance_, pair);
#endif
  }

  INLINE static void FindShown(const uint32_t (&visible)[2], const Shared& shared, int index,
                               ShownQueries& shown) {
#ifdef BIAS
    const uint32_t kept_keys = SharedAddress(shared.kept_keys, index);
    const auto first_keys = [&](auto visit) { ReadBias<8>(shared.bias[index], kept_keys, visit); };
    if (shown.IsSettledBy(visible, first_keys) || !shown.MayGrow(visible)) return;
    shown.Look(visible,
               [&](auto visit) { ReadBias<kKeyTile / 2>(shared.bias[index], kept_keys, visit); });
#endif
  }

  INLINE void Drop(Narrowed<Element, kKeyTile>& P) const {
    DropP(p_.dropout, P, words_.of_queries, [&](int j) { return words_.OfColumn(j); });
  }

 private:
  const Params& p_;
  Score score_;
  UnitTerms unit_;
  float slope_ = 0, distance_ = 0;  // The second is of the lane's first query and key.
  DropoutWords<kKeyTile> words_;
};

}  // namespace jax_fattn::hopper::forward
