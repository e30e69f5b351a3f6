// A warpgroup that attends one unit after another, with int8 logits and 16-bit values.
//
// A tile of 128 keys takes longer in the softmax than in its products, so the warpgroup must never
// wait for those. It takes such a tile in halves: the products of one run during the softmax of
// the other. A head of 256 has registers only for tiles of 64 keys, which it takes whole.
#pragma once

#include "xla_ffi/kernels/attention/softmax.cuh"
#include "xla_ffi/kernels/sm90/forward/consumer_base.cuh"

namespace jax_fattn::hopper::forward {

class Consumer : ConsumerBase {
  static constexpr int kKeys = eight_bits::kRecordKeys;
  using Softmax = OnlineSoftmax<Element, kKeys, kValueSize>;
  using Dots = int[kKeys / 2];

  struct Tile {
    TileScales scales;
    Visible visible;
    uint32_t flags;
  };

 public:
  using ConsumerBase::ConsumerBase;

  INLINE void Run() {
    if (kKeyTile == kKeys && warpgroup_ == kWarpgroups - 1) PassTurn();
    while (TakeQueries()) {
      Softmax::Sums out;
#pragma unroll
      for (int i = 0; i < kValueSize / 2; ++i) out[i] = 0;
      Pin(out), BeginItem(softmax_);
      states_.keys.WaitUntilFull();
      if constexpr (kKeyTile > kKeys) {
        WalkInHalves(out);
      } else {
        Walk(out);
      }
      if (!kTiling.holds_query) states_.queries.Release();
      StoreUnit(out, states_.items - 1, 1,
                [&](int second, float scale) { return softmax_.Finish(second, scale, false); });
    }
  }

 private:
  // ptxas would run the products one at a time if every wait left some running.
  INLINE void WalkInHalves(Softmax::Sums& out) {
    Dots early, late;
    WgmmaFence(), StartHalf(early, 0), StartHalf(late, 1), WgmmaWait<0>(early, late);
    int last_values = -1;
    float early_units[4], late_units[4];
    Tile tile{TileScales(shared_, states_)};
    tile.scales.ReadGroups(0, early_units);
    tile.flags = Uniform(ReadFlagsInFirstLane(true));
    for (bool is_last = false, is_usual = IsUsual(tile, early_units); !is_last;) {
      tile.scales = TileScales(shared_, states_), is_last = tile.flags & kIsLast;
      tile.scales.ReadGroups(1, late_units);
      if (!is_usual) ReadVisible(tile.flags, tile.visible);
      const int keys = states_.keys.stage(), values = states_.values.stage();
      states_.keys.Advance();
      const bool has_arrived = states_.values.IsFull() & states_.keys.IsFull();

      Softmax::NarrowP early_P, late_P;
      if (!is_usual || !Try(early, early_units, early_P))
        WeighFromPeaks<0>(early, tile, early_P, out);
      if (!__all_sync(~0u, has_arrived)) {
        states_.values.WaitUntilFull();
        if (!is_last) states_.keys.WaitUntilFull();
      }
      states_.values.Advance();
      WgmmaWait<0>(late);
      // After the last tile, the dot products and the scales are stale, and unused.
      WgmmaFence(), StartAdding(out, early_P, 0, values), StartHalf(early, 0);
      TileScales(shared_, states_).ReadGroups(0, early_units);
      const uint32_t next_flags = ReadFlagsInFirstLane(!is_last);
      states_.keys.Release(keys, true), states_.values.Release(last_values, last_values >= 0);
      last_values = values;

      if (!is_usual || !Try(late, late_units, late_P)) WeighFromPeaks<1>(late, tile, late_P, out);
      tile.flags = Uniform(next_flags), is_usual = IsUsual(tile, early_units);
      WgmmaWait<0>(early);
      WgmmaFence(), StartAdding(out, late_P, 1, values), StartHalf(late, 1);
    }
    WgmmaWait<0>(early, late, out);
    states_.values.Release(last_values, true);
  }

  // A tile's product with its values runs during the next one's softmax. The first is of no
  // weights.
  INLINE void Walk(Softmax::Sums& out) {
    Softmax::NarrowP P = {};
    states_.values.WaitUntilFull();
    for (bool is_first = true, is_last = false; !is_last; is_first = false) {
      Dots dots;
      TakeTurn();
      WgmmaFence(), StartHalf(dots, 0), StartAdding(out, P, 0, states_.values.stage()),
          WgmmaCommit();
      PassTurn();
      Tile tile{TileScales(shared_, states_)};
      float units[4], weights[kKeys / 2];
      tile.scales.ReadGroups(0, units);
      tile.flags = ReadStep(tile.visible), is_last = tile.flags & kIsLast;
      WgmmaWait<1>(dots), states_.keys.Release();
      const auto keep = [&](int i, float low, float high) {
        weights[i] = low, weights[i + 1] = high;
      };
      if (IsUsual(tile, units) && softmax_.TryIntegers(dots, units, keep)) {
        WgmmaWait<0>(out, weights);
#pragma unroll
        for (int i = 0; i < kKeys / 2; i += 2) SetP<Element>(P, i, weights[i], weights[i + 1]);
      } else {
        WgmmaWait<0>(out, dots);
        WeighFromPeaks<0>(dots, tile, P, out);
      }
      if (!is_first) states_.values.Release();
      states_.values.WaitUntilFull();
      if (!is_last) states_.keys.WaitUntilFull();
    }
    WgmmaFence(), StartAdding(out, P, 0, states_.values.stage()), WgmmaCommit(), WgmmaWait<0>(out);
    states_.values.Release();
  }

  INLINE uint32_t ReadFlagsInFirstLane(bool exists) const {
    return LoadIntegerIf(exists && Lane() == 0,
                         SharedAddress(shared_.steps, StepIndex()) + OFFSET_OF(Step, flags));
  }

  INLINE static bool IsUsual(const Tile& tile, const float (&units)[4]) {
    return __all_sync(~0u, (tile.flags <= kIsLast) & (units[0] > 0));
  }

  INLINE bool Try(const Dots& dots, const float (&units)[4], Softmax::NarrowP& P) {
    return softmax_.TryIntegers(
        dots, units, [&](int i, float low, float high) { SetP<Element>(P, i, low, high); });
  }

  template <int kHalf>
  INLINE void WeighFromPeaks(Dots& dots, const Tile& tile, Softmax::NarrowP& P,
                             Softmax::Sums& out) {
    Softmax::Logits logits;
    Pin(dots), tile.scales.MakeLogits<kHalf * kKeys>(dots, logits);
    const auto columns = [&](int second) { return tile.visible.Of(second) >> kHalf * kKeys / 4; };
    if (tile.flags > kIsLast) HideOtherColumns(logits, {columns(0), columns(1)});
    float factors[2];
    softmax_.Exponentiate(logits, P, {}, factors, /*had_trial=*/false);
    WgmmaWait<0>(out);
    Softmax::Rescale(out, factors);
  }

  INLINE void StartHalf(Dots& dots, int half) const {
    StartDots(dots, shared_.key[states_.keys.stage()].From(half * kKeys));
  }

  INLINE void StartAdding(Softmax::Sums& out, const Softmax::NarrowP& P, int half,
                          int stage) const {
    const SmemDescriptor values = shared_.Values(stage).From(0);
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i)
      Wgmma<Element, kByRows>(out, P[i], values.Rows(half * kKeys / 16 + i));
  }

  Softmax softmax_;
};

}  // namespace jax_fattn::hopper::forward
