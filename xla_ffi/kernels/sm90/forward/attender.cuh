// A warpgroup that attends one unit after another.
//
// Each turn on the tensor cores adds one tile's values and finds the next tile's logits, also where
// that tile is the next item's first. Between its turns it does the softmax, while the others
// multiply.
#ifndef XLA_FFI_KERNELS_SM90_FORWARD_ATTENDER_CUH_
#define XLA_FFI_KERNELS_SM90_FORWARD_ATTENDER_CUH_

#include "xla_ffi/kernels/sm90/forward/sums.cuh"
#include "xla_ffi/kernels/sm90/forward/terms.cuh"

namespace jax_fattn::hopper::forward {

class Attender {
  using Softmax = Sums::Softmax;
  static constexpr bool kAddsRounded = kKeepsRemainders && !kHasOnes;

 public:
  INLINE Attender(const Params& p, Shared& shared, int warpgroup)
      : p_(p), shared_(shared), warpgroup_(warpgroup), at_(shared) {}

  INLINE void Run() {
    if (!TakeQueries()) return;
    if (warpgroup_ == kWarpgroups - 1) PassTurn();
    Logits logits;
    Sums out;
    at_.keys.WaitUntilFull();
    TakeTurn();
    BeginProducts();
    StartLogits(logits);
    PassTurn();
    softmax_.SetScales(StepTerms().ScaleOfSoftmax(p_), StepTerms().ScaleOfSoftmax(p_));
    softmax_.Restart();
    for (bool is_first = true, goes_on = true; goes_on;) {
      StepTerms terms;
      const bool is_last = FinishLogits(logits, terms);
      const float scale = terms.ScaleOfSoftmax(p_);
      if (kHasScales) softmax_.SetScales(scale, scale);
      Softmax::Weights weights;
      Trial trial;
      if (kFindsMax || is_first || terms.IsSteep() ||
          !softmax_.TryToWeigh(logits, weights, trial)) {
        float factors[2];
        softmax_.Weigh(logits, weights, trial, factors);
        if (!is_first) out.Rescale(factors);
      }
      if (kAddsRounded) softmax_.SumRounded(weights);
      if (kHasDropout) terms.Drop(p_, weights);
      const uint32_t item = at_.items - 1;
      goes_on = !is_last || TakeQueries();
      at_.values.WaitUntilFull();
      if (goes_on) at_.keys.WaitUntilFull();

      TakeTurn();
      BeginProducts();
      out.StartAdding(weights, shared_, at_.values.slot(), /*adds=*/!is_first);
      StartLogits(logits);  // The very last are of stale keys, and unused.
      PassTurn();
      out.Wait<1>();
      at_.values.Release();
      if (is_last) Store(out, item, scale), softmax_.Restart(), shown_.Restart();
      is_first = is_last;
    }
    WaitForProducts<0>(logits);
  }

 private:
  INLINE void TakeTurn() const {
    if (kWarpgroups > 1) SyncAt(1 + warpgroup_, 256);
  }
  INLINE void PassTurn() const {
    if (kWarpgroups > 1) ArriveAt(warpgroup_ == kWarpgroups - 1 ? 1 : 2 + warpgroup_, 256);
  }

  INLINE uint32_t DestinationAddress(uint32_t item) const {
    return SharedAddress(shared_.destinations, item % kDestinationSlots * kWarpgroups + warpgroup_);
  }

  INLINE auto QueryTile() const {
    // A lone slot is a zero that ptxas cannot see through. It would else hoist every descriptor of
    // the tile out of the main loop, and spill to make room for them.
    const int slot = kTiling.query_slots == 1 ? at_.items >> 31 : at_.queries.slot();
    return shared_.query[slot * kWarpgroups + warpgroup_];
  }

  // Whether there is another item.
  INLINE bool TakeQueries() {
    at_.queries.WaitUntilFull();
    constexpr int kQueries = 8;
    if (ReadWordsAsWarp<int>(DestinationAddress(at_.items++) + kQueries) < 0) return false;
    if constexpr (kTiling.holds_query) {
#pragma unroll
      for (int i = 0; i < kHeadSize / 16; ++i)
        LoadFragment(QueryTile().FragmentAddress(threadIdx.x / 32 % 4 * 16, i), query_[i]);
      FinishLoads(), at_.queries.Release();
    }
    return true;
  }

  INLINE void StartLogits(Logits& logits) const {
    const Operand query = QueryTile().From(0), key = shared_.key[at_.keys.slot()].From(0);
#pragma unroll
    for (int i = 0; i < kHeadSize / 16; ++i) {
      if constexpr (kTiling.holds_query) {
        Multiply<Element, kByColumns>(logits, query_[i], key.Columns(i), i > 0);
      } else {
        Multiply<Element, kByColumns>(logits, query.Columns(i), key.Columns(i), i > 0);
      }
    }
    CommitProducts();
  }

  // Caps, biases and masks them too. Says whether the tile is its item's last.
  INLINE bool FinishLogits(Logits& logits, StepTerms& terms) {
    const int index = at_.keys.slot() * kWarpgroups + warpgroup_;
    const uint32_t step = SharedAddress(shared_.steps, index);
    const auto flags = ReadWordsAsWarp<uint32_t>(step);
    const bool is_partial = flags > kIsLast;
    Visible visible;
#if HAS_MASK
    const uint32_t units = SharedAddress(shared_.masked_units, (at_.items - 1) % kItemSlots);
    if (is_partial)
      visible.Read(p_, flags, step, units + warpgroup_ * sizeof(MaskedUnit),
                   SharedAddress(shared_.bits, index));
#else
    if (is_partial) visible.Read(p_, flags, step);
#endif
    if (kHasSlopes || kHasDropout || kHasScales) {
      terms.Read(
          SharedAddress(shared_.terms, (at_.items - 1) % kItemSlots * kWarpgroups + warpgroup_),
          step);
    }
    if constexpr (kHasBias) {
      const uint32_t columns[] = {is_partial ? visible.Of(0) : ~0u,
                                  is_partial ? visible.Of(1) : ~0u};
      StepTerms::FindShown(columns, shared_, index, shown_);
    }
    WaitForProducts<0>(logits);
    if (!kHasBias) at_.keys.Release();
    if (!kTiling.holds_query && flags & kIsLast) at_.queries.Release();
    if constexpr (kHasCap) {
#pragma unroll
      for (float& logit : logits) logit = Tanh(logit * terms.InnerScale(p_));
    }
    if (kHasAddend) terms.AddTo(logits, terms.OuterScale(p_), shared_, index);
    if (kHasBias) FinishLoads(), kHasKeptKeys ? at_.keys.ReleaseAsLane() : at_.keys.Release();
    if (is_partial) visible.HideOthers(logits);
    return flags & kIsLast;
  }

  INLINE void Store(const Sums& sums, uint32_t item, float scale) const {
    Softmax::Sums out;
    sums.Read(out);
    const auto to = ReadWordsAsWarp<Destination>(DestinationAddress(item));
    const int words = p_.value_size / 8;
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int query = QueryOfLane(second), scalar = to.scalar + query;
      const bool exists = query < to.queries, speaks = exists && Lane() % 4 == 0;
      Totals totals = softmax_.Finish(second, scale, kAddsRounded);
      if (kHasOnes) totals.rounded = sums.OfOnes(second);
      totals = shown_.Mask(second, totals);
      const float factor = FactorOf(totals, to.sink) * KeptFactor(p_.terms);
      if (kHasMask && to.vector < 0) {
        float* const vector = p_.partial_out + int64_t{scalar} * p_.value_size;
        StoreWideRow(out, second, factor, vector, exists, words);
        StorePart(speaks, totals, p_.partial_totals + scalar);
        continue;
      }
      StoreScalars<Element, kKeepsRemainders>(speaks, totals, p_.residual, p_.remainders, scalar);
      if (kFindsMax) StoreIf(speaks, p_.max_logits + scalar, totals.reference);
      const uint64_t word = uint64_t{uint32_t(to.vector + query * p_.kv_heads * p_.group)} * words;
      StoreOutput<Element, kKeepsRemainders>(
          out, second, factor, static_cast<uint4*>(p_.out) + word,
          reinterpret_cast<uint2*>(p_.remainders.out) + word, exists, words);
    }
  }

  const Params& p_;
  Shared& shared_;
  const int warpgroup_;
  Cursors at_;
  Softmax softmax_;
  ShownRows shown_;
  uint32_t query_[kHeadSize / 16][4];
};

}  // namespace jax_fattn::hopper::forward

#endif  // XLA_FFI_KERNELS_SM90_FORWARD_ATTENDER_CUH_
