// A warpgroup that owns 64 keys. It keeps their dkey, their dvalue or both in registers while all
// the queries of all the group's heads pass by, and hands on the gradient of the logits.
// Its logits are transposed, with a row for each key, so they feed the next product from registers.
#ifndef XLA_FFI_KERNELS_SM90_BACKWARD_KEY_GRADIENTS_CUH_
#define XLA_FFI_KERNELS_SM90_BACKWARD_KEY_GRADIENTS_CUH_

#include "xla_ffi/kernels/sm90/backward/partials.cuh"
#include "xla_ffi/kernels/sm90/backward/probabilities.cuh"
#include "xla_ffi/kernels/sm90/backward/query_gradients.cuh"

namespace jax_fattn::hopper {

template <bool kOwnsDKey, bool kOwnsDValue>
class KeyGradients {
  using DKey = float[kHeadSize / 2];
  using DValue = float[kValueSize / 2];
  // Where a step's two warpgroups meet, if one has dvalue and the other dkey.
  static constexpr int kFirstBarrier = 1, kBothThreads = 256;
  static constexpr bool kHasOwnSlopes = kHasCap || kHasDropout;  // They are not the weights.

 public:
  INLINE KeyGradients(const Params& p, Shared& shared, int half)
      : p_(p),
        shared_(shared),
        half_(half),
        found_(Findings::FromBits(ReadAsWarp(shared.findings))),
        at_(shared),
        query_gradients_(p, shared, half) {}

  INLINE void Run() {
    while (true) {
      at_.keys.WaitUntilFull();
      const int steps = ReadAsWarp(shared_.items[KeySlot()].steps);
      if (steps < 0) return;
      if constexpr (kHoldsKeys) {
        Hold(key_, shared_.key[KeySlot()]), Hold(value_, shared_.value[KeySlot()]);
      }
      terms_.Read(p_, shared_, KeySlot());
      DKey dkey = {};
      DValue dvalue = {};
      // A step's dquery is made a step later, when the other half has long been handed on.
      constexpr int kDelay = kDivision == kKeysOnly;
      for (int left = steps; left > -kDelay; --left) {
        if (left > 0) RunOrSkipStep(dkey, dvalue);
        if (kDelay && left < steps) query_gradients_.RunStep(/*frees_keys=*/false);
      }
      const ItemHeader item = ReadAsWarp(shared_.items[KeySlot()]);
      at_.keys.Release();
      if (kOwnsDKey) Store<kHeadWords>(dkey, Scale() * found_.Headroom(), kDKey, item);
      if (kOwnsDValue) Store<kValueWords>(dvalue, KeptFactor(p_.terms), kDValue, item);
      // Without this, the compiler takes the loop for divergent and forgoes uniform registers.
      __syncwarp();
    }
  }

 private:
  INLINE float Scale() const { return Scaled(p_.scale, terms_.scale); }
  INLINE int KeySlot() const { return kSlots.keys > 1 ? at_.keys.slot() : 0; }
  INLINE Operand Queries() const { return shared_.query[at_.queries.slot()].From(0); }
  INLINE Operand DOut() const { return shared_.dout[at_.queries.slot()].From(0); }

  INLINE void RunOrSkipStep(DKey& dkey, DValue& dvalue) {
    at_.queries.WaitUntilFull();
    const int coverage = ReadAsWarp(at_.step().coverage[half_]);
    if constexpr (!kOwnsDKey) {
      RunValueStep(coverage, dvalue);
    } else if constexpr (!kOwnsDValue) {
      RunKeyStep(coverage, dkey);
    } else if (coverage != kNothing) {
      kHasTwoTiles ? RunStep(coverage, dkey, dvalue) : RunNarrowStep(coverage, dkey, dvalue);
    } else {
      if (kHasBias) at_.bias.Release();
      at_.dlogits.WaitUntilEmpty();
      at_.dlogits.full().ArriveAsWarp();
    }
    at_.dlogits.Advance(), ++at_.steps;
    at_.queries.Release();
  }

  // All its arithmetic comes at once, while the other warpgroup multiplies.
  INLINE void RunStep(int coverage, DKey& dkey, DValue& dvalue) {
    Logits logits, dprobs;
    StartLogits(logits), StartDProbs(dprobs);
    Fragments probs, slopes, dlogits;
    const Visible visible = Weigh</*kPending=*/1>(coverage, logits, probs, slopes);
    WaitForProducts<0>(dprobs);
    Drop(&probs, &dprobs);
    kHasCap ? Differentiate(slopes, dprobs, visible, found_, dlogits)
            : Differentiate(logits, dprobs, visible, found_, dlogits);
    at_.dlogits.WaitUntilEmpty();
    PutInSlot(dlogits);
    BeginProducts(), AddProduct(dvalue, probs, DOut()), AddProduct(dkey, dlogits, Queries());
    HandOn();
    WaitForProducts<0>(dkey, dvalue);
  }

  // With registers for one float32 tile only.
  INLINE void RunNarrowStep(int coverage, DKey& dkey, DValue& dvalue) {
    Logits logits, dprobs;
    StartLogits(logits);
    Fragments probs, slopes, dlogits;
    const Visible visible = Weigh(coverage, logits, probs, slopes);
    Drop(&probs, nullptr);
    if constexpr (kHasOwnSlopes) {  // They take the registers that dprobs needs.
      BeginProducts(), AddProduct(dvalue, probs, DOut());
      WaitForProducts<0>(dvalue);
      StartDProbs(dprobs);
    } else {
      StartDProbs(dprobs), AddProduct(dvalue, probs, DOut());
    }
    WaitForProducts<!kHasOwnSlopes>(dprobs);
    Drop(nullptr, &dprobs);
    Differentiate(slopes, dprobs, visible, found_, dlogits);
    at_.dlogits.WaitUntilEmpty();
    AddToDKey(dlogits, dkey);
    WaitForProducts<0>(dkey, dvalue);
  }

  // The slopes pass through the slot that then takes the logits' gradient.
  INLINE void RunValueStep(int coverage, DValue& dvalue) {
    Logits logits;
    StartLogits(logits);
    Fragments probs, slopes;
    Weigh(coverage, logits, probs, slopes);
    Drop(&probs, nullptr);
    BeginProducts(), AddProduct(dvalue, probs, DOut());
    at_.dlogits.WaitUntilEmpty();
    PutInSlot(slopes);
    ArriveAt(kFirstBarrier + at_.dlogits.slot(), kBothThreads);
    WaitForProducts<0>(dvalue);
  }

  INLINE void RunKeyStep(int coverage, DKey& dkey) {
    Logits dprobs;
    StartDProbs(dprobs);
    const Visible visible(p_, shared_, at_, coverage);
    WaitForProducts<0>(dprobs);
    Drop(nullptr, &dprobs);
    SyncAt(kFirstBarrier + at_.dlogits.slot(), kBothThreads);
    Fragments slopes, dlogits;
    Hold(slopes, shared_.dlogits[at_.dlogits.slot()]);
    Differentiate(slopes, dprobs, visible, found_, dlogits);
    AddToDKey(dlogits, dkey);
    WaitForProducts<0>(dkey);
  }

  // The logits are still being multiplied, and so many products after them.
  template <int kPending = 0>
  INLINE Visible Weigh(int coverage, Logits& logits, Fragments& probs, Fragments& slopes) {
    const Addends addends(p_, shared_, at_, terms_);
    if constexpr (kHasCap) {
      const ByQuery residuals(p_, p_.residuals, at_.step());
      const Visible visible(p_, shared_, at_, coverage);
      WaitForProducts<kPending>(logits);
      ExponentiateCapped(p_, Scaled(p_.inner_scale, terms_.scale), logits, residuals, addends,
                         probs, slopes);
      if (kHasBias) FinishLoads(), at_.bias.Release();
      if (found_.has_huge_residuals) DivideByRemainders(p_, at_.step(), probs, slopes);
      visible.ZeroOthers(probs, slopes);
      return visible;
    } else {
      const Visible visible(p_, shared_, at_, coverage);
      WaitForProducts<kPending>(logits);
      if (kHasAddend) addends.ScaleAndAdd(Scale(), logits);
      if (kHasBias) FinishLoads(), at_.bias.Release();
      const float scale = kHasAddend ? 1 : Scale();
      if (found_.has_huge_residuals) SubtractResiduals(p_, at_.step(), logits, scale);
      visible.HideOthers(logits, -Infinity());
      Exponentiate(logits, found_.has_huge_residuals ? kLog2E : scale * kLog2E, probs);
      memcpy(slopes, probs, sizeof(probs));
      return visible;
    }
  }

  INLINE void Drop(Fragments* probs, Logits* dprobs) const {
    if (!kHasDropout) return;
    DropInStep(p_, SharedAddress(shared_.drop_records, at_.queries.slot()),
               ReadAsWarp(shared_.items[KeySlot()].first_key), probs, dprobs);
  }

  template <int kCount>
  INLINE static void AddProduct(float (&sum)[kCount], const Fragments& weights,
                                const Operand& vectors) {
#pragma unroll
    for (int i = 0; i < kQueryTile / 16; ++i) MultiplyRows<Element>(sum, weights[i], vectors, i);
    CommitProducts();
  }

  INLINE void StartLogits(Logits& logits) const {
    StartDots<!kHasCap>(logits, key_, shared_.key[KeySlot()], Queries(),
                        found_.has_huge_residuals ? kNoOffset : kResidual);
  }

  INLINE void StartDProbs(Logits& dprobs) const {
    StartDots<!kHasDropout>(dprobs, value_, shared_.value[KeySlot()], DOut(), kDelta);
  }

  // Starts each query's column at its offset, by one more product. That reads the offsets once,
  // where every warp would load them for itself, and shared memory's bandwidth is what bounds the
  // kernel.
  template <bool kHasOffset, int kChunks, typename Keys>
  INLINE void StartDots(Logits& result, const uint32_t (&held)[kChunks][4], const Keys& keys,
                        const Operand& queries, OffsetKind kind) const {
    BeginProducts();
    if (kHasOffset) {
      SetFromRecords(result, SharedAddress(shared_.selectors, kind),
                     SharedAddress(shared_.offsets, at_.queries.slot()));
    }
    const Operand own = keys.From(half_ * kHalfTile);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const bool adds = kHasOffset || i > 0;
      if constexpr (kHoldsKeys) {
        Multiply<Element, kByColumns>(result, held[i], queries.Columns(i), adds);
      } else {
        Multiply<Element, kByColumns>(result, own.Columns(i), queries.Columns(i), adds);
      }
    }
    CommitProducts();
  }

  template <int kChunks, typename Keys>
  INLINE static void Hold(uint32_t (&fragments)[kChunks][4], const Keys& tile) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      LoadFragment(tile.FragmentAddress(FirstKeyOfWarp(), i), fragments[i]);
  }

  INLINE void PutInSlot(const Fragments& fragments) const {
    const auto tile = shared_.dlogits[at_.dlogits.slot()];
#pragma unroll
    for (int i = 0; i < kQueryTile / 16; ++i)
      StoreFragment(tile.FragmentAddress(FirstKeyOfWarp(), i), fragments[i]);
  }

  INLINE void HandOn() const {
    PublishToAsyncUnits();
    at_.dlogits.full().ArriveAsWarp();
  }

  // The stores land while the product is issued, unless a warpgroup like this one waits for them.
  INLINE void AddToDKey(const Fragments& dlogits, DKey& dkey) const {
    PutInSlot(dlogits);
    if (kDivision == kKeysOnly) HandOn();
    BeginProducts(), AddProduct(dkey, dlogits, Queries());
    if (kDivision != kKeysOnly) HandOn();
  }

  template <int kWords, int kCount>
  INLINE void Store(const float (&gradient)[kCount], float factor, KeyResult result,
                    const ItemHeader& item) const {
    const KeyVectors vectors = item.partial < 0 ? FinalVectors(p_, result, item)
                                                : PartialVectors(p_, result, item.partial);
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int key = KeyOfLane(second);
      StoreRow<Element>(gradient, second, factor, vectors.Of(key), key < item.keys, kWords);
    }
  }

  const Params& p_;
  Shared& shared_;
  const int half_;
  const Findings found_;
  ItemTerms terms_ = {};
  Cursors at_;
  QueryGradients query_gradients_;
  uint32_t key_[kHeadSize / 16][4], value_[kValueSize / 16][4];
};

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_KERNELS_SM90_BACKWARD_KEY_GRADIENTS_CUH_
