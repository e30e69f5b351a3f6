// A warpgroup that owns 64 keys. It keeps their dkey, their dvalue or both in registers while all
// the queries of all the group's heads pass by, and hands on the gradient of the logits.
// Its logits are transposed, with a row for each key, so they feed the next product from registers.
#pragma once

#include "xla_ffi/kernels/sm90/backward/probabilities.cuh"
#include "xla_ffi/kernels/sm90/backward/query_gradients.cuh"
#include "xla_ffi/kernels/sm90/backward/slots.cuh"

namespace jax_fattn::hopper::backward {

template <bool kOwnsDKey, bool kOwnsDValue>
class KeyGradients {
  using DKey = float[kHeadSize / 2];
  using DValue = float[kValueSize / 2];
  // Where a step's two warpgroups meet, if one has dvalue and the other dkey.
  static constexpr int kFirstBarrier = 1, kBothThreads = 256;
  static constexpr bool kKeepsChainedP = !kIsLinear || kHasDropout;  // It differs from P.
  static_assert(!kSumsTerms || kIsLinear || kDivision != kAllApart, "weighted P is not handed on");

 public:
  INLINE KeyGradients(const Params& p, Shared& shared, int half)
      : p_(p),
        shared_(shared),
        half_(half),
        found_(Findings::FromBits(ReadAsWarp(shared.findings))),
        states_(shared),
        exchange_(shared),
        query_gradients_(p, shared, half) {}

  INLINE void Run() {
    while (true) {
      states_.keys.WaitUntilFull();
      const int steps = ReadAsWarp(shared_.items[KeyStage()].steps);
      if (steps < 0) return;
      if constexpr (kHoldsKeys) {
        Hold(key_, shared_.key[KeyStage()]), Hold(value_, shared_.Values(KeyStage()));
      }
      item_score_.Read(p_, shared_, KeyStage());
      DKey dkey = {};
      DValue dvalue = {};
      // A step's dquery is made a step later, when the other half has long been handed on.
      constexpr int kDelay = kDivision == kKeysOnly;
      for (int left = steps; left > -kDelay; --left) {
        if (left > 0) RunOrSkipStep(dkey, dvalue);
        if (kDelay && left < steps) query_gradients_.RunStep(/*frees_keys=*/false);
      }
      const ItemHeader item = ReadAsWarp(shared_.items[KeyStage()]);
      states_.keys.Release();
      if (kOwnsDKey) StoreDKey(dkey, item);
      if (kOwnsDValue) {
        const FeatureRun own = Slices(kSlices).OfValue(Slice(), 0);
        Store<kValueWords>(dvalue, KeptFactor(p_.dropout), kDValue, item, own);
      }
      // Without this, the compiler takes the loop for divergent and forgoes uniform registers.
      __syncwarp();
    }
  }

 private:
  INLINE int KeyStage() const { return kStages.keys > 1 ? states_.keys.stage() : 0; }
  INLINE SmemDescriptor Queries() const { return shared_.query[states_.queries.stage()].From(0); }
  INLINE SmemDescriptor DOut() const {
    return shared_.dout[kIsSliced ? states_.douts.stage() : states_.queries.stage()].From(0);
  }

  INLINE void RunOrSkipStep(DKey& dkey, DValue& dvalue) {
    states_.queries.WaitUntilFull();
    const int coverage = ReadAsWarp(states_.step().coverage[half_]);
    if constexpr (!kOwnsDKey) {
      RunValueStep(coverage, dvalue);
    } else if constexpr (!kOwnsDValue) {
      RunKeyStep(coverage, dkey);
    } else if (coverage != kNothing) {
      kHasTwoTiles ? RunStep(coverage, dkey, dvalue) : RunNarrowStep(coverage, dkey, dvalue);
    } else {
      if (kHasBias) states_.bias.Release();
      states_.dS.WaitUntilEmpty();
      states_.dS.full().ArriveAsWarp();
    }
    states_.dS.Advance(), ++states_.steps;
    states_.queries.Release();
  }

  // All its arithmetic comes at once, while the other warpgroup multiplies.
  INLINE void RunStep(int coverage, DKey& dkey, DValue& dvalue) {
    Logits logits, dP;
    StartLogits(logits), StartDP(dP);
    Fragments P, chained_P, weighted_P, dS;
    const Visible visible = MakeP</*kPending=*/1>(coverage, logits, P, chained_P, weighted_P);
    WgmmaWait<0>(dP);
    Drop(&P, &dP);
    kIsLinear ? MakeDS(logits, logits, dP, visible, dS)
              : MakeDS(chained_P, weighted_P, dP, visible, dS);
    states_.dS.WaitUntilEmpty();
    PutInStage(dS);
    WgmmaFence(), AddProduct(dvalue, P, DOut()), AddProduct(dkey, dS, Queries());
    HandOn();
    WgmmaWait<0>(dkey, dvalue);
  }

  // This step has registers for one float32 tile only.
  INLINE void RunNarrowStep(int coverage, DKey& dkey, DValue& dvalue) {
    Logits logits, dP;
    StartLogits(logits);
    Fragments P, chained_P, weighted_P, dS;
    const Visible visible = MakeP(coverage, logits, P, chained_P, weighted_P);
    Drop(&P, nullptr);
    if constexpr (kKeepsChainedP) {  // Chained P takes the registers that dP needs.
      WgmmaFence(), AddProduct(dvalue, P, DOut());
      WgmmaWait<0>(dvalue);
      StartDP(dP);
    } else {
      StartDP(dP), AddProduct(dvalue, P, DOut());
    }
    WgmmaWait<!kKeepsChainedP>(dP);
    Drop(nullptr, &dP);
    MakeDS(chained_P, kIsLinear ? chained_P : weighted_P, dP, visible, dS);
    states_.dS.WaitUntilEmpty();
    AddToDKey(dS, dkey);
    WgmmaWait<0>(dkey, dvalue);
  }

  // Chained P passes through the stage that then takes the logits' gradient.
  INLINE void RunValueStep(int coverage, DValue& dvalue) {
    Logits logits;
    StartLogits(logits);
    Fragments P, chained_P, unused;
    MakeP(coverage, logits, P, chained_P, unused);
    Drop(&P, nullptr);
    if (kIsSliced) states_.douts.WaitUntilFull();
    WgmmaFence(), AddProduct(dvalue, P, DOut());
    states_.dS.WaitUntilEmpty();
    PutInStage(chained_P);
    BarArrive(kFirstBarrier + states_.dS.stage(), kBothThreads);
    WgmmaWait<0>(dvalue);
    if (kIsSliced) states_.douts.Release();
  }

  INLINE void RunKeyStep(int coverage, DKey& dkey) {
    Logits dP;
    if (kIsSliced) states_.douts.WaitUntilFull();
    StartDP(dP);
    const Visible visible(p_, shared_, states_, coverage);
    WgmmaWait<0>(dP);
    if (kIsSliced) states_.douts.Release();
    exchange_.Complete(dP);
    Drop(nullptr, &dP);
    BarSync(kFirstBarrier + states_.dS.stage(), kBothThreads);
    Fragments chained_P, dS;
    Hold(chained_P, shared_.dS[states_.dS.stage()]);
    MakeDS(chained_P, chained_P, dP, visible, dS);
    AddToDKey(dS, dkey);
    WgmmaWait<0>(dkey);
  }

  // The logits are still being multiplied, and so many products after them.
  template <int kPending = 0>
  INLINE Visible MakeP(int coverage, Logits& logits, Fragments& P, Fragments& chained_P,
                       Fragments& weighted_P) {
    const StepScore score(p_, shared_, states_, item_score_);
    const float scale = item_score_.score.scale();
    if constexpr (!kIsLinear) {
      const ByQuery lses(p_, p_.lses, states_.step());
      const Visible visible(p_, shared_, states_, coverage);
      WgmmaWait<kPending>(logits), exchange_.Complete(logits);
      if (found_.has_huge_lses) {
        const ByQuery remainders(p_, p_.lse_remainders, states_.step());
        ExponentiateChained<true>(score, scale, logits, lses, remainders, P, chained_P, weighted_P);
      } else {
        ExponentiateChained<false>(score, scale, logits, lses, lses, P, chained_P, weighted_P);
      }
      if (kHasBias) FinishLoads(), states_.bias.Release();
      visible.ZeroOthers(P, chained_P);
      if (kSumsTerms) visible.ZeroOthers(weighted_P, weighted_P);
      return visible;
    } else {
      const Visible visible(p_, shared_, states_, coverage);
      WgmmaWait<kPending>(logits), exchange_.Complete(logits);
      score.Apply(logits);
      if (kHasBias) FinishLoads(), states_.bias.Release();
      if (found_.has_huge_lses) SubtractLses(p_, states_.step(), logits, scale);
      visible.HideOthers(logits, -Infinity());
      Exponentiate(logits, found_.has_huge_lses ? kLog2E : scale * kLog2E, P);
      memcpy(chained_P, P, sizeof(P));
      return visible;
    }
  }

  template <typename P>
  INLINE void MakeDS(const P& chained_P, const P& weighted_P, Logits& dP, const Visible& visible,
                     Fragments& dS) const {
    visible.HideOthers(dP, 0);  // They can be infinite, and zero times that is NaN.
    if (kSumsTerms && Slice() == 0)
      SumForTerms(p_, PlaceOfLane(p_, shared_, states_), item_score_.score, weighted_P, dP);
    Differentiate(chained_P, dP, found_, dS);
  }

  INLINE void Drop(Fragments* P, Logits* dP) const {
    if (!kHasDropout) return;
    DropInStep(p_, SharedAddress(shared_.drop_records, states_.queries.stage()),
               ReadAsWarp(shared_.items[KeyStage()].first_key), P, dP);
  }

  template <int kCount>
  INLINE static void AddProduct(float (&sum)[kCount], const Fragments& P,
                                const SmemDescriptor& vectors) {
#pragma unroll
    for (int i = 0; i < kQueryTile / 16; ++i) WgmmaByRows<Element>(sum, P[i], vectors, i);
    WgmmaCommit();
  }

  INLINE void StartLogits(Logits& logits) const {
    StartDots<kIsLinear>(logits, key_, shared_.key[KeyStage()], Queries(),
                         found_.has_huge_lses ? kNoOffset : kLse);
  }

  INLINE void StartDP(Logits& dP) const {
    StartDots<!kHasDropout>(dP, value_, shared_.Values(KeyStage()), DOut(), kDelta);
  }

  // Starts each query's column at its offset, by one more product. That reads the offsets once,
  // where every warp would load them for itself, and shared memory's bandwidth is what bounds the
  // kernel.
  template <bool kHasOffset, int kChunks, typename Keys>
  INLINE void StartDots(Logits& result, const uint32_t (&held)[kChunks][4], const Keys& keys,
                        const SmemDescriptor& queries, OffsetKind kind) const {
    WgmmaFence();
    if (kHasOffset) {
      SetFromRecords(result, SharedAddress(shared_.selectors, kind),
                     SharedAddress(shared_.offsets, states_.queries.stage()));
    }
    const SmemDescriptor own = keys.From(half_ * kHalfTile);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const bool adds = kHasOffset || i > 0;
      if constexpr (kHoldsKeys) {
        Wgmma<Element, kByColumns>(result, held[i], queries.Columns(i), adds);
      } else {
        Wgmma<Element, kByColumns>(result, own.Columns(i), queries.Columns(i), adds);
      }
    }
    WgmmaCommit();
  }

  template <int kChunks, typename Keys>
  INLINE static void Hold(uint32_t (&fragments)[kChunks][4], const Keys& tile) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      Ldmatrix(tile.FragmentAddress(FirstKeyOfWarp(), i), fragments[i]);
  }

  INLINE void PutInStage(const Fragments& fragments) const {
    const auto tile = shared_.dS[states_.dS.stage()];
#pragma unroll
    for (int i = 0; i < kQueryTile / 16; ++i)
      Stmatrix(tile.FragmentAddress(FirstKeyOfWarp(), i), fragments[i]);
  }

  INLINE void HandOn() const {
    FenceProxyAsync();
    states_.dS.full().ArriveAsWarp();
  }

  // The stores land while the product is issued, unless a warpgroup like this one waits for them.
  INLINE void AddToDKey(const Fragments& dS, DKey& dkey) const {
    PutInStage(dS);
    if (kDivision == kKeysOnly) HandOn();
    WgmmaFence(), AddProduct(dkey, dS, Queries());
    if (kDivision != kKeysOnly) HandOn();
  }

  INLINE void StoreDKey(const DKey& dkey, const ItemHeader& item) const {
    constexpr Slices kOwn = kSlices;
    constexpr int kLead = kOwn.lead(), kRest = kHeadSize - kLead;
    const float factor = item_score_.score.dot_scale() * found_.Headroom();
    Store<kHeadWords>(Part<0, kLead>(dkey), factor, kDKey, item, kOwn.OfHead(Slice(), 0));
    if constexpr (kRest > 0)
      Store<kHeadWords>(Part<kLead, kRest>(dkey), factor, kDKey, item, kOwn.OfHead(Slice(), kLead));
  }

  template <int kFirst, int kFeatures>
  INLINE static const auto& Part(const DKey& dkey) {
    return reinterpret_cast<const float (&)[kFeatures ? kFeatures / 2 : 1]>(dkey[kFirst / 2]);
  }

  template <int kWords, int kCount>
  INLINE void Store(const float (&gradient)[kCount], float factor, KeyResult result,
                    const ItemHeader& item, FeatureRun run) const {
    const KeyVectors vectors =
        item.slot < 0 ? FinalVectors(p_, result, item) : SlotVectors(p_, result, item.slot);
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int key = KeyOfLane(second);
      StoreRow<Element, /*kMayBeShort=*/kIsSliced, /*kIsStreamed=*/kOwnsRows>(
          gradient, second, factor, vectors.Of(key) + run.first / 8, key < item.keys,
          kIsSliced ? WordsInside(run, kWords) : kWords);
    }
  }

  const Params& p_;
  Shared& shared_;
  const int half_;
  const Findings found_;
  ItemScore item_score_ = {};
  PipelineStates states_;
  Exchange<2, kQueryTile> exchange_;
  QueryGradients<0> query_gradients_;
  uint32_t key_[kHeadSize / 16][4], value_[kValueSize / 16][4];
};

}  // namespace jax_fattn::hopper::backward
