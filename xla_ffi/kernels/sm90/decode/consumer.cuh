// A warpgroup that attends one unit after another. Two take the units by turns, so one's start
// overlaps the other's end, and if an item has two they also take turns on the tensor cores.
#pragma once

#include "xla_ffi/kernels/decoding/scores.cuh"
#include "xla_ffi/kernels/sm90/decode/follower.cuh"
#include "xla_ffi/kernels/sm90/decode/widening.cuh"

namespace jax_fattn::hopper::decode {

class Consumer {
  using Logits = Softmax::Logits;
  static constexpr int kTurnBarriers = 1, kQueryBarriers = 3;
  static constexpr bool kSumsRounded = kKeepsRemainders && !kIsExact;

 public:
  INLINE Consumer(const Params& p, Shared& shared, int warpgroup)
      : p_(p), shared_(shared), warpgroup_(warpgroup), states_(shared) {}

  INLINE void Run() {
    if (warpgroup_ == 1) PassTurn(true);
    while (true) {
      states_.items.WaitUntilFull();
      const Item& item = shared_.items[states_.items.stage()];
      const int tiles = ReadAsWarp(item.tiles);
      if (tiles < 0) return;
      const int units = UnitsOf(ReadAsWarp(item.vectors));
      const int unit = kItemUnits > 1 ? (states_.queries.stage() ^ warpgroup_) % 2 : 0;
      if (unit == 1) states_.queries.Advance();
      unit < units ? Attend(item, unit, tiles, /*takes_turns=*/units > 1) : LetPass(tiles);
      if (unit == 0 && units > 1) states_.queries.Advance();
      states_.items.Release();
    }
  }

 private:
  INLINE void LetPass(int tiles) {
    for (; tiles > 0; --tiles) {
      states_.keys.WaitUntilFull(), states_.keys.Release();
      if (!kSharesPool) states_.values.WaitUntilFull(), states_.values.Release();
    }
  }

  INLINE void Attend(const Item& item, int unit, int tiles, bool takes_turns) {
    const Visibility visibility(p_, item, unit);
    Pairs pairs(p_, item, unit);
    if (kIsWide<Element>) has_vectors_ = Uniform(VectorOfLane(unit, 0)) < ReadAsWarp(item.vectors);
    shown_.Restart();
    const Scores scores = TakeQueries(item);
    if (Positions::kAreNeeded) positions_ = Positions(p_, item, unit);
    Softmax softmax;
    softmax.SetScales(scores.of[0].scale(), scores.of[1].scale());
    softmax.Restart();
    Logits logits;
    NarrowP P;
    Sums out = {};  // Left undefined, it makes NVRTC 12.8 run the products one at a time.

    states_.keys.WaitUntilFull();
    Begin(takes_turns), StartLogits(logits), PassTurn(takes_turns);
    FinishLogits(logits, visibility, pairs, scores, 0, tiles);
    float factors[2];
    softmax.Exponentiate(logits, P, Trial(), factors);
    if (kSumsRounded) softmax.SumRounded(P);
    HandOn(shared_, states_, &P, factors);
    for (int tile = 1; tile < tiles; ++tile) {
      if constexpr (kSharesPool) {
        // With room for two tiles only, this one's must be free before the next is awaited.
        AddLastValues(out, P, /*adds=*/tile > 1, takes_turns);
        states_.keys.WaitUntilFull();
        Begin(takes_turns), StartLogits(logits), PassTurn(takes_turns);
      } else {
        states_.values.WaitUntilFull(), states_.keys.WaitUntilFull();
        Begin(takes_turns), StartValues(P, /*adds=*/tile > 1, out);
        StartLogits(logits), PassTurn(takes_turns);
        Await<1>(out);
        states_.values.Release();
      }
      FinishLogits(logits, visibility, pairs, scores, tile, tiles);
      factors[0] = factors[1] = 1;
      Trial trial;
      if (kFindsMax || !softmax.TryToExponentiate(logits, P, trial))
        softmax.Exponentiate(logits, P, trial, factors), Softmax::Rescale(out, factors);
      if (kSumsRounded) softmax.SumRounded(P);
      HandOn(shared_, states_, &P, factors);
    }
    AddLastValues(out, P, /*adds=*/tiles > 1, takes_turns);
    Store(item, unit, out, softmax, scores);
  }

  // In float32 each warp multiplies for itself, and at once.
  INLINE void Begin(bool takes_turns) const {
    if (kIsWide<Element>) return;
    if (!kWidens) FenceProxyAsync();  // The producer's copies.
    if (kItemUnits > 1 && takes_turns) BarSync(kTurnBarriers + warpgroup_, 256);
    WgmmaFence();
  }
  INLINE void PassTurn(bool takes_turns) const {
    if (kItemUnits > 1 && takes_turns && !kIsWide<Element>)
      BarArrive(kTurnBarriers + 1 - warpgroup_, 256);
  }
  template <int kPending, typename Results>
  INLINE static void Await(Results& results) {
    kIsWide<Element> ? FinishLoads() : WgmmaWait<kPending>(results);
  }

  INLINE auto QueryTile() const {
    // A zero that ptxas cannot see through. It would else hoist every descriptor of the tile out of
    // the main loop, and spill to make room for them.
    return shared_.query[states_.queries.stage() + (states_.keys.stage() >> 30)];
  }

  INLINE Scores TakeQueries(const Item& item) const {
    const float factor = CacheFactor(p_, item, 0);
    Scores scores(p_, item);
    states_.queries.WaitUntilFull();
    if constexpr (kWidens) {
      float factors[2];
      NarrowQueries(QueryTile(), factor, kQueryBarriers + warpgroup_, factors);
      scores.of[0].Undo(factors[0]), scores.of[1].Undo(factors[1]);
    }
    return scores;
  }

  INLINE void StartLogits(Logits& logits) const {
    const auto keys = shared_.key[states_.keys.stage()];
    if constexpr (kIsWide<Element>) {
#pragma unroll
      for (float& x : logits) x = 0;
      if (has_vectors_) MultiplyWideKeys(QueryTile(), keys, logits);
    } else {
      const SmemDescriptor query = QueryTile().From(0), key = keys.From(0);
#pragma unroll
      for (int i = 0; i < kHeadSize / 16; ++i)
        Wgmma<KeyElement, kByColumns>(logits, query.Columns(i), key.Columns(i), i > 0);
      WgmmaCommit();
    }
  }

  INLINE void StartValues(const NarrowP& P, bool adds, Sums& out) {
    if constexpr (kIsWide<Element>) {
      if (has_vectors_) AddWideValues(P, ValueTile(shared_, states_), out);
    } else {
      StartSums(shared_, states_, 0, P, adds, out);
    }
  }

  // Applies the score and the masks too.
  INLINE void FinishLogits(Logits& logits, const Visibility& visibility, Pairs& pairs,
                           const Scores& scores, int tile, int tiles) {
    const bool is_partial = kIsMasked || visibility.Cuts(tile * kKeyTile);
    uint32_t visible[2];
    if (kHasBias) visible[0] = visible[1] = ~0u;
    if (is_partial) kIsMasked ? pairs.ReadMask(visible) : visibility.Read(tile * kKeyTile, visible);
    Await<0>(logits);
    if (!kSharesPool) states_.keys.Release();
    if (tile == tiles - 1) states_.queries.ReleaseAsLane();
    if (kHasBias) pairs.FindShown(visible, shown_);
    scores.MakeLogits(p_, logits, pairs, positions_, tile * kKeyTile);
    pairs.MoveTo(tile + 1);
    if (is_partial) HideOtherColumns(logits, visible);
  }

  // Adds values with no logits after them.
  INLINE void AddLastValues(Sums& out, const NarrowP& P, bool adds, bool takes_turns) {
    if (!kSharesPool) states_.values.WaitUntilFull();
    Begin(takes_turns), StartValues(P, adds, out), PassTurn(takes_turns);
    Await<0>(out);
    AtValues(states_).Release();
  }

  INLINE void Store(const Item& item, int unit, const Sums& out, const Softmax& softmax,
                    const Scores& scores) {
    const float of_value = CacheFactor(p_, item, 1);
    const Destination to[] = {{p_, item, unit, 0}, {p_, item, unit, 1}};
    float factors[2];
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const Totals totals = softmax.Finish(second, scores.of[second].scale(), kSumsRounded);
      factors[second] = to[second].StoreTotals(p_, shown_.Mask(second, totals)) * of_value;
    }
    HandOn(shared_, states_, nullptr, factors);
#pragma unroll
    for (int second = 0; second < 2; ++second)
      to[second].Store<kSharers>(p_, 0, out, factors[second]);
  }

  const Params& p_;
  Shared& shared_;
  const int warpgroup_;
  PipelineStates states_;
  Positions positions_ = {};
  ShownQueries shown_;
  bool has_vectors_ = true;  // This warp has some.
};

}  // namespace jax_fattn::hopper::decode
