// A warpgroup that attends one unit after another.
//
// Each turn on the tensor cores adds one tile's values and finds the next tile's logits, also where
// that tile is the next item's first. Between its turns it does the softmax, while the others
// multiply.
#ifndef XLA_FFI_KERNELS_SM90_FORWARD_ATTENDER_CUH_
#define XLA_FFI_KERNELS_SM90_FORWARD_ATTENDER_CUH_

#include "xla_ffi/kernels/common/softmax.cuh"
#include "xla_ffi/kernels/sm90/forward/terms.cuh"

namespace jax_fattn::hopper::forward {

class Attender {
  using Softmax = OnlineSoftmax<Element, kKeyTile, kValueSize>;
  using Weights = Softmax::Weights;
  using Sums = Softmax::Sums;

 public:
  INLINE Attender(const Params& p, Shared& shared, int warpgroup)
      : p_(p), shared_(shared), warpgroup_(warpgroup), at_(shared), softmax_(Scale(), Scale()) {}

  INLINE void Run() {
    if (!TakeQueries()) return;
    if (warpgroup_ == kWarpgroups - 1) PassTurn();
    Logits logits;
    Sums out = {};  // Left undefined, it makes NVRTC 12.8 run the products one at a time.
    at_.keys.WaitUntilFull();
    TakeTurn();
    BeginProducts();
    StartLogits(logits);
    PassTurn();
    softmax_.Restart();
    for (bool is_first = true, goes_on = true; goes_on;) {
      StepTerms terms;
      const bool is_last = FinishLogits(logits, terms);
      Weights weights;
      if (kFindsMax || is_first || terms.IsSteep() || !softmax_.TryToWeigh(logits, weights)) {
        softmax_.Weigh(logits, weights, out, !is_first);
      }
      if (kHasDropout) terms.Drop(p_, weights);
      const uint32_t item = at_.items - 1;
      if (is_last) goes_on = TakeQueries();
      at_.values.WaitUntilFull();
      if (goes_on) at_.keys.WaitUntilFull();

      TakeTurn();
      BeginProducts();
      StartSums(out, weights, /*adds=*/!is_first);
      StartLogits(logits);  // The very last are of stale keys, and unused.
      PassTurn();
      WaitForProducts<1>(out);
      at_.values.Release();
      if (is_last) Store(out, item), softmax_.Restart();
      is_first = is_last;
    }
    WaitForProducts<0>(logits);
  }

 private:
  INLINE float Scale() const { return kHasAddend ? 1 : p_.scale; }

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
    if (kHasSlopes || kHasDropout) {
      terms.Read(
          SharedAddress(shared_.terms, (at_.items - 1) % kItemSlots * kWarpgroups + warpgroup_),
          step);
    }
    WaitForProducts<0>(logits);
    if (!kHasBias) at_.keys.Release();
    if (!kTiling.holds_query && flags & kIsLast) at_.queries.Release();
    if constexpr (kHasCap) {
#pragma unroll
      for (float& logit : logits) logit = Tanh(logit * p_.inner_scale);
    }
    if (kHasAddend) terms.AddTo(logits, p_.scale, shared_, index);
    if (kHasBias) FinishLoads(), kHasKeptKeys ? at_.keys.ReleaseAsLane() : at_.keys.Release();
    if (is_partial) visible.HideOthers(logits);
    return flags & kIsLast;
  }

  INLINE void StartSums(Sums& out, const Weights& weights, bool adds) const {
    const Operand value = shared_.value[at_.values.slot()].From(0);
#pragma unroll
    for (int i = 0; i < kKeyTile / 16; ++i)
      Multiply<Element, kByRows>(out, weights[i], value.Rows(i), adds || i > 0);
    CommitProducts();
  }

  INLINE void Store(const Sums& out, uint32_t item) const {
    const auto to = ReadWordsAsWarp<Destination>(DestinationAddress(item));
    const int words_of_vector = p_.value_size / 8;
    const bool is_part = kHasMask && to.vector < 0;
    float* const residual = is_part ? p_.partial_residual : p_.residual;
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int query = QueryOfLane(second);
      const bool exists = query < to.queries;
      const Softmax::Row row = WithTerms(p_.terms, softmax_.Finish(second, Scale(), to.sink));
      const uint32_t vector =
          is_part ? to.scalar + query : to.vector + query * p_.kv_heads * p_.group;
      uint4* const all = static_cast<uint4*>(is_part ? p_.partial_out : p_.out);
      StoreRow<Element>(out, second, row.factor, all + uint64_t{vector} * words_of_vector, exists,
                        words_of_vector);
      StoreIf(exists && residual && Lane() % 4 == 0, residual + to.scalar + query, row.residual);
      if (kFindsMax) {
        float* const max_logits = is_part ? p_.partial_max_logits : p_.max_logits;
        StoreIf(exists && Lane() % 4 == 0, max_logits + to.scalar + query, row.reference);
      }
    }
  }

  const Params& p_;
  Shared& shared_;
  const int warpgroup_;
  Cursors at_;
  Softmax softmax_;
  uint32_t query_[kHeadSize / 16][4];
};

}  // namespace jax_fattn::hopper::forward

#endif  // XLA_FFI_KERNELS_SM90_FORWARD_ATTENDER_CUH_
