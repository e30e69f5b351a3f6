// A warpgroup that attends one unit after another.
//
// Each turn on the tensor cores adds one tile's values and finds the next tile's logits, also where
// that tile is the next item's first. Between its turns it does the softmax, while the others
// multiply.
#pragma once

#include "xla_ffi/kernels/attention/merge.cuh"
#include "xla_ffi/kernels/sm90/forward/step_score.cuh"
#include "xla_ffi/kernels/sm90/forward/sums.cuh"

namespace jax_fattn::hopper::forward {

class Consumer {
  using Softmax = Sums::Softmax;
  static constexpr bool kAddsRounded = kKeepsRemainders && !kHasOnes;

 public:
  INLINE Consumer(const Params& p, Shared& shared, int warpgroup)
      : p_(p), shared_(shared), warpgroup_(warpgroup), states_(shared), exchange_(shared) {}

  INLINE void Run() {
    if (!TakeQueries()) return;
    if (warpgroup_ == kWarpgroups - 1) PassTurn();
    Logits logits;
    Sums out;
    states_.keys.WaitUntilFull();
    TakeTurn();
    WgmmaFence();
    StartLogits(logits);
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
      if (kIsSliced) StartLogits(logits);
      out.StartAdding(P, shared_, states_.values.stage(), /*adds=*/!is_first);
      if (!kIsSliced) StartLogits(logits);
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

  INLINE void TakeTurn() const {
    if (kWarpgroups > 1) BarSync(1 + warpgroup_, 256);
  }
  INLINE void PassTurn() const {
    if (kWarpgroups > 1) BarArrive(warpgroup_ == kWarpgroups - 1 ? 1 : 2 + warpgroup_, 256);
  }

  INLINE uint32_t DestinationAddress(uint32_t item) const {
    return SharedAddress(shared_.destinations,
                         item % kDestinationStages * kWarpgroups + warpgroup_);
  }

  INLINE uint32_t ScoreAddress() const {
    return SharedAddress(shared_.scores,
                         (states_.items - 1) % kItemStages * kWarpgroups + warpgroup_);
  }

  INLINE auto QueryTile() const {
    // A lone stage is a zero that ptxas cannot see through. It would else hoist every descriptor of
    // the tile out of the main loop, and spill to make room for them.
    const int stage = kTiling.query_stages == 1 ? states_.items >> 31 : states_.queries.stage();
    return shared_.query[stage * kWarpgroups + warpgroup_];
  }

  // Whether there is another item.
  INLINE bool TakeQueries() {
    states_.queries.WaitUntilFull();
    if (READ_FIELD(Destination, queries, DestinationAddress(states_.items++)) < 0) return false;
    if constexpr (kTiling.holds_query) {
#pragma unroll
      for (int i = 0; i < kHeadSize / 16; ++i)
        Ldmatrix(QueryTile().FragmentAddress(threadIdx.x / 32 % 4 * 16, i), query_[i]);
      FinishLoads(), states_.queries.Release();
    }
    return true;
  }

  INLINE void StartLogits(Logits& logits) const {
    const SmemDescriptor query = QueryTile().From(0),
                         key = shared_.key[states_.keys.stage()].From(0);
#pragma unroll
    for (int i = 0; i < kHeadSize / 16; ++i) {
      if constexpr (kTiling.holds_query) {
        Wgmma<Element, kByColumns>(logits, query_[i], key.Columns(i), i > 0);
      } else {
        Wgmma<Element, kByColumns>(logits, query.Columns(i), key.Columns(i), i > 0);
      }
    }
    WgmmaCommit();
  }

  // Applies the score and the masks too, and says whether the tile is its item's last.
  INLINE bool FinishLogits(Logits& logits, StepScore& score) {
    const int index = states_.keys.stage() * kWarpgroups + warpgroup_;
    const uint32_t step = SharedAddress(shared_.steps, index);
    const auto flags = READ_FIELD(Step, flags, step);
    const bool is_partial = flags > kIsLast;
    Visible visible;
#if HAS_MASK
    const uint32_t units = SharedAddress(shared_.masked_units, (states_.items - 1) % kItemStages);
    if (is_partial)
      visible.Read(p_, flags, step, units + warpgroup_ * sizeof(MaskedUnit),
                   SharedAddress(shared_.bits, index));
#else
    if (is_partial) visible.Read(p_, flags, step);
#endif
    const uint32_t unit = ScoreAddress();
    if (kHasMaskMod && flags & kAsksMask)
      visible.KeepShown(p_, PlaceOfLane(unit, READ_FIELD(Step, offset, step)));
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
    const auto to = ReadWordsAsWarp<Destination>(DestinationAddress(item));
    const int words = p_.value_size / 8;
    const FeatureRun own = Slices(kSlices).OfValue(Slice(), 0);
    const int own_words = kIsSliced ? WordsInside(own, words) : words;
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int query = QueryOfLane(second), scalar = to.scalar + query;
      const bool exists = query < to.queries, speaks = exists && Lane() % 4 == 0 && Slice() == 0;
      Totals totals = softmax_.Finish(second, scale, kAddsRounded);
      if (kHasOnes) totals.rounded = sums.OfOnes(second);
      totals = shown_.Mask(second, totals);
      const float factor = FactorOf(totals, to.sink) * KeptFactor(p_.dropout);
      if (kHasMask && to.vector < 0) {
        float* const vector = p_.split_out + int64_t{scalar} * p_.value_size + own.first;
        StoreWideRow(out, second, factor, vector, exists, own_words);
        StoreSplit(speaks, totals, p_.split_totals + scalar);
        continue;
      }
      StoreScalars<Element, kKeepsRemainders>(speaks, totals, p_.lse, p_.remainders, scalar);
      if (kFindsMax) StoreIf(speaks, p_.max_logits + scalar, totals.reference);
      const uint64_t word =
          uint64_t{uint32_t(to.vector + query * p_.kv_heads * p_.group)} * words + own.first / 8;
      StoreOutput<Element, kKeepsRemainders, /*kMayBeShort=*/kIsSliced>(
          out, second, factor, static_cast<uint4*>(p_.out) + word,
          reinterpret_cast<uint2*>(p_.remainders.out) + word, exists, own_words);
    }
  }

  const Params& p_;
  Shared& shared_;
  const int warpgroup_;
  PipelineStates states_;
  Exchange<kWarpgroups, kKeyTile> exchange_;
  Softmax softmax_;
  ShownQueries shown_;
  UnitTerms terms_;
  uint32_t query_[kHeadSize / 16][4];
};

}  // namespace jax_fattn::hopper::forward
