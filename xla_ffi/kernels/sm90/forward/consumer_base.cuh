// What a warpgroup does whatever its values are: it takes units, finds their logits, and stores
// their results.
#pragma once

#include "xla_ffi/kernels/attention/merge.cuh"
#include "xla_ffi/kernels/sm90/forward/scales.cuh"
#include "xla_ffi/kernels/sm90/wgmma_bytes.cuh"

namespace jax_fattn::hopper::forward {

template <typename Dots, typename Query>
INLINE void AddToDots(Dots& dots, const Query& query, uint64_t key, bool adds) {
  if constexpr (kHasEightBits) {
    WgmmaOfBytes<Element, Element>(dots, query, key, adds);
  } else {
    Wgmma<Element, kByColumns>(dots, query, key, adds);
  }
}

class ConsumerBase {
 public:
  INLINE ConsumerBase(const Params& p, Shared& shared, int warpgroup)
      : p_(p), shared_(shared), warpgroup_(warpgroup), states_(shared) {}

 protected:
  INLINE void TakeTurn() const {
    if (kWarpgroups > 1) BarSync(1 + warpgroup_, 256);
  }
  INLINE void PassTurn(int zero = 0) const {
    if (kWarpgroups > 1)
      BarArrive(zero + (warpgroup_ == kWarpgroups - 1 ? 1 : 2 + warpgroup_), 256);
  }

  INLINE uint32_t DestinationAddress(uint32_t item) const {
    return SharedAddress(shared_.destinations,
                         item % kDestinationStages * kWarpgroups + warpgroup_);
  }

  INLINE uint32_t ScoreAddress(uint32_t item) const {
    return SharedAddress(shared_.scores, item % kItemStages * kWarpgroups + warpgroup_);
  }
  INLINE uint32_t ScoreAddress() const { return ScoreAddress(states_.items - 1); }

  INLINE RowScale ScaleOfRow(uint32_t item, int second) const {
    return RowScale::Read(shared_, ScoreAddress(item),
                          item % kDestinationStages * kWarpgroups + warpgroup_, second);
  }

  // With 8 bits, each row of the item that was last taken has a scale of its own.
  template <typename Softmax>
  INLINE void BeginItem(Softmax& softmax) const {
    const RowScale first = ScaleOfRow(states_.items - 1, 0),
                   second = ScaleOfRow(states_.items - 1, 1);
    softmax.Restart(), softmax.SetScales(first.size, second.size);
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
      for (int i = 0; i < kKeyWords / 16; ++i)
        Ldmatrix(QueryTile().FragmentAddress(threadIdx.x / 32 % 4 * 16, i), query_[i]);
      FinishLoads(), states_.queries.Release();
    }
    return true;
  }

  template <typename Dots>
  INLINE void StartDots(Dots& dots) const {
    StartDots(dots, shared_.key[states_.keys.stage()].From(0));
  }

  template <typename Dots>
  INLINE void StartDots(Dots& dots, const SmemDescriptor& key, bool adds = false) const {
    const SmemDescriptor query = QueryTile().From(0);
#pragma unroll
    for (int i = 0; i < kKeyWords / 16; ++i) {
      if constexpr (kTiling.holds_query) {
        AddToDots(dots, query_[i], key.Columns(i), adds || i > 0);
      } else {
        AddToDots(dots, query.Columns(i), key.Columns(i), adds || i > 0);
      }
    }
    WgmmaCommit();
  }

  INLINE int StepIndex() const { return states_.keys.stage() * kWarpgroups + warpgroup_; }

  // Gives the flags of the step whose keys have arrived. If it is partial, it also sets `visible`.
  INLINE uint32_t ReadStep(Visible& visible) const {
    const auto flags = READ_FIELD(Step, flags, SharedAddress(shared_.steps, StepIndex()));
    return ReadVisible(flags, visible), flags;
  }

  INLINE void ReadVisible(uint32_t flags, Visible& visible) const {
    const uint32_t step = SharedAddress(shared_.steps, StepIndex());
#if HAS_MASK
    const uint32_t units = SharedAddress(shared_.masked_units, (states_.items - 1) % kItemStages);
    if (flags > kIsLast)
      visible.Read(p_, flags, step, units + warpgroup_ * sizeof(MaskedUnit),
                   SharedAddress(shared_.bits, StepIndex()));
#else
    if (flags > kIsLast) visible.Read(p_, flags, step);
#endif
    if (kHasMaskMod && flags & kAsksMask)
      visible.KeepShown(p_, PlaceOfLane(ScoreAddress(), READ_FIELD(Step, offset, step)));
  }

  // `finish(second, scale)` gives a row's totals. `out` is `inflation` times as large as they have
  // it.
  template <typename Finish>
  INLINE void StoreUnit(const float (&out)[kValueSize / 2], uint32_t item, float scale,
                        const Finish& finish, float inflation = 1) const {
    const auto to = ReadWordsAsWarp<Destination>(DestinationAddress(item));
    const int words = p_.value_size / 8;
    const FeatureRun own = Slices(kSlices).OfValue(Slice(), 0);
    const int own_words = kIsSliced ? WordsInside(own, words) : words;
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int query = QueryOfLane(second), scalar = to.scalar + query;
      const bool exists = query < to.queries, speaks = exists && Lane() % 4 == 0 && Slice() == 0;
      const RowScale row = kHasEightBits ? ScaleOfRow(item, second) : RowScale{scale};
      Totals totals = finish(second, row.size);
      if (kHasInt8Logits) row.Shift(totals);
      float factor = FactorOf(totals, to.sink) * KeptFactor(p_.dropout);
      if (kHasFp8Values) factor *= row.of_values / inflation;
      // The output is a mean by the weights as they were rounded.
      if (IS_SET(SUMS_EXACTLY) && totals.exact > 0)
        factor *= __fdividef(totals.exact, totals.rounded);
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
      if constexpr (kHasFp8Inputs) {
        StoreFp8Row<Element>(out, second, factor, static_cast<uint4*>(p_.out) + word / 2, exists);
      } else {
        StoreOutput<Element, kKeepsRemainders, /*kMayBeShort=*/kIsSliced>(
            out, second, factor, static_cast<uint4*>(p_.out) + word,
            reinterpret_cast<uint2*>(p_.remainders.out) + word, exists, own_words);
      }
    }
  }

  const Params& p_;
  Shared& shared_;
  const int warpgroup_;
  PipelineStates states_;
  uint32_t query_[kKeyWords / 16][4];
};

}  // namespace jax_fattn::hopper::forward
