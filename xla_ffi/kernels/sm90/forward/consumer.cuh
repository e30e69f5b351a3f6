// A warpgroup that attends one unit after another.
//
// Each turn on the tensor cores adds one tile's values and finds the next tile's logits, also where
// that tile is the next item's first. Between its turns it does the softmax, while the others
// multiply.
#pragma once

#include "xla_ffi/kernels/sm90/forward/consumer_base.cuh"
#include "xla_ffi/kernels/sm90/forward/step_score.cuh"
#include "xla_ffi/kernels/sm90/forward/sums.cuh"

namespace jax_fattn::hopper::forward {

class Consumer : ConsumerBase {
  using Softmax = Sums::Softmax;
  static constexpr bool kAddsRounded = kKeepsRemainders && !kHasOnes;

 public:
  using ConsumerBase::ConsumerBase;

  INLINE void Run() {
    if (!TakeQueries()) return;
    if (warpgroup_ == kWarpgroups - 1) PassTurn();
    Logits logits;
    Sums out;
    states_.keys.WaitUntilFull();
    TakeTurn();
    WgmmaFence();
    StartDots(logits);
    PassTurn();
    if (kIsSliced) WgmmaWait<0>(logits), exchange_.Send(logits);
    softmax_.SetScales(Score(p_.score).scale(), Score(p_.score).scale());
    softmax_.Restart();
    for (bool is_first = true, goes_on = true; goes_on;) {
      if (kHasScoreMod && is_first) terms_.Read(p_, ScoreAddress());
      StepScore score(p_, terms_);
      const bool is_last = FinishLogits(logits, score);
      const float scale = score.scale();
      if (kHasScales) softmax_.SetScales(scale, scale);
      Softmax::NarrowP P;
      Trial trial;
      if (kFindsMax || is_first || score.IsSteep() ||
          !softmax_.TryToExponentiate(logits, P, trial)) {
        float factors[2];
        softmax_.Exponentiate(logits, P, trial, factors, /*had_trial=*/!is_first);
        if (!is_first) out.Rescale(factors);
      }
      if (kAddsRounded) softmax_.SumRounded(P);
      if (kHasDropout) score.Drop(P);
      const uint32_t item = states_.items - 1;
      goes_on = !is_last || TakeQueries();
      states_.values.WaitUntilFull();
      if (goes_on) states_.keys.WaitUntilFull();

      TakeTurn();
      WgmmaFence();
      // A slice's logits come first, so that they travel to the partner while the values are added.
      // The very last logits are of stale keys, and unused.
      if (kIsSliced) StartDots(logits);
      out.StartAdding(P, shared_, states_.values.stage(), /*adds=*/!is_first);
      if (!kIsSliced) StartDots(logits);
      PassTurn();
      if (kIsSliced) WgmmaWait<1>(logits), exchange_.Send(logits);
      out.Wait<!kIsSliced>();
      kKeysAreValues ? FreeKeys(states_.values) : states_.values.Release();
      if (is_last) Store(out, item, scale), softmax_.Restart(), shown_.Restart();
      is_first = is_last;
    }
    WgmmaWait<0>(logits);
    if (kIsSliced) exchange_.AddReceived(logits);
  }

 private:
  template <typename State>
  INLINE static void FreeKeys(State& state) {
    (kHasBias && kHasKeptKeys) ? state.ReleaseAsLane() : state.Release();
  }
  INLINE void LeaveKeys() { kKeysAreValues ? states_.keys.Advance() : FreeKeys(states_.keys); }

  // Applies the score and the masks too, and says whether the tile is its item's last.
  INLINE bool FinishLogits(Logits& logits, StepScore& score) {
    const int index = StepIndex();
    const uint32_t step = SharedAddress(shared_.steps, index), unit = ScoreAddress();
    Visible visible;
    const uint32_t flags = ReadStep(visible);
    const bool is_partial = flags > kIsLast;
    if (kHasSlopes || kHasDropout || kHasScales || kHasScoreMod) score.Read(unit, step);
#ifdef SCORE_MOD
    score.PrefetchNextTerms(SharedAddress(shared_.prefetched, warpgroup_));
#endif
    if constexpr (kHasBias) {
      const uint32_t columns[] = {is_partial ? visible.Of(0) : ~0u,
                                  is_partial ? visible.Of(1) : ~0u};
      StepScore::FindShown(columns, shared_, index, shown_);
    }
    WgmmaWait<0>(logits);
    if (!kHasBias) LeaveKeys();
    if (!kTiling.holds_query && flags & kIsLast) states_.queries.Release();
    exchange_.AddReceived(logits);
    score.Apply(logits, shared_, index);
    if (kHasBias) FinishLoads(), LeaveKeys();
    if (is_partial) visible.HideOthers(logits);
    return flags & kIsLast;
  }

  INLINE void Store(const Sums& sums, uint32_t item, float scale) const {
    Softmax::Sums out;
    sums.Read(out);
    StoreUnit(out, item, scale, [&](int second, float own_scale) {
      Totals totals = softmax_.Finish(second, own_scale, kAddsRounded);
      if (kHasOnes) totals.rounded = sums.OfOnes(second);
      return shown_.Mask(second, totals);
    });
  }

  Exchange<kWarpgroups, kKeyTile> exchange_{shared_};
  Softmax softmax_;
  ShownQueries shown_;
  UnitTerms terms_;
};

}  // namespace jax_fattn::hopper::forward
