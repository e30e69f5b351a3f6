// A warpgroup that attends one unit after another, with weights and values in FP8.
//
// The tensor cores drop what is small beside a running sum of FP8 products. So each tile's product
// starts from zero, and is added to the sums in float32.
#pragma once

#include "xla_ffi/kernels/attention/tile_softmax.cuh"
#include "xla_ffi/kernels/sm90/forward/consumer_base.cuh"
#if !HAS_INT8_LOGITS
#include "xla_ffi/kernels/sm90/forward/exact_dots.cuh"
#endif

namespace jax_fattn::hopper::forward {

INLINE void PutOnes(Shared& shared) {
  constexpr int kWords = 8 * kRowBytes / 4;
  constexpr uint32_t kOnes = kIsE5M2<Element> ? 0x3c3c3c3c : 0x38383838;
  for (int i = threadIdx.x; i < kTiling.value_stages * kWords; i += blockDim.x)
    StoreInteger(shared.value[i / kWords].RowAddress(kValueSize) + i % kWords * 4, kOnes);
#if HAS_INT8_LOGITS
  if (threadIdx.x < 32) shared.full_bytes[threadIdx.x] = ~0u;
#endif
}

class Consumer : ConsumerBase {
  using Softmax = TileSoftmax<kKeyTile, IS_SET(SUMS_EXACTLY)>;
  using Sums = float[kValueSize / 2];
#if HAS_INT8_LOGITS
  using Dots = int[kKeyTile / 2];
#else
  using Dots = Logits;
#endif
  // Whether the next dot products have registers beside those of the values' product.
  static constexpr bool kOverlaps = kHasFp8Inputs && kWarpgroups < 3 && kValueSize <= 128;
  // Three warpgroups would else fall into step, and all want the exponentials at once.
  static constexpr bool kTakesTurns = kHasFp8Inputs && kWarpgroups == 3;
  // A product of constants adds this to the integers, which is more than any dot product of 128
  // features. Positive integers need no conversion, since their bits are subnormal floats.
  static constexpr int kOrigin = kHasInt8Logits && kHeadSize <= 128 ? 32 * 255 * 255 : 0;
  // A product has so many features, and the last one has the ones too. Three warpgroups lack the
  // registers for 128, but with int8 logits and no mask, the few spills cost less than a second
  // wait.
  static constexpr int kPart =
      kValueSize == 64 || (kWarpgroups > 2 && (kHasFp8Inputs || kHasMask)) ? 64 : 128;
  static constexpr int kParts = kValueSize / kPart;
  using Product = float[kPart / 2];
  using LastProduct = float[kPart / 2 + 4];

 public:
  using ConsumerBase::ConsumerBase;

  INLINE void Run() {
    if (kTakesTurns && warpgroup_ == kWarpgroups - 1) PassTurn();
    while (TakeQueries()) {
      Sums out;
#pragma unroll
      for (int i = 0; i < kValueSize / 2; ++i) out[i] = 0;
      BeginItem(softmax_);
      is_negative_ = ScaleOfRow(states_.items - 1, 0).is_negative;
      if constexpr (kOverlaps) {
        WalkOverlapped(out);
      } else {
        Walk(out);
      }
      if (!kTiling.holds_query) states_.queries.Release();
      StoreUnit(
          out, states_.items - 1, 1,
          [&](int second, float scale) { return softmax_.Finish(second, scale); },
          Softmax::kInflation);
    }
  }

 private:
  INLINE void Walk(Sums& out) {
    for (bool is_last = false; !is_last;) {
      Dots dots;
      Logits elements;
      Softmax::Factors factors;
      Softmax::NarrowP P;
      states_.keys.WaitUntilFull();
      WgmmaFence(), StartFromOrigin(dots);
      states_.values.WaitUntilFull();
      is_last = BeginStep<0>(dots, elements, factors,
                             [&](const float (&of_sums)[2]) { Rescale(out, of_sums); });
      Weigh(elements, factors, P);
      if constexpr (kParts > 1) {
        Product product;
        WgmmaFence(), StartProduct(product, P, 0), WgmmaWait<0>(product);
        Add(product, factors, 0, out);
      }
      LastProduct product;
      WgmmaFence(), StartProduct(product, P, kParts - 1), WgmmaWait<0>(product);
      states_.values.Release();
      Add(product, factors, kParts - 1, out);
    }
  }

  // A tile's product runs during the next tile's search for its peaks. The first is of no weights.
  INLINE void WalkOverlapped(Sums& out) {
    Softmax::NarrowP P = {};
    Softmax::Factors pending = {};
    LastProduct product;
    states_.keys.WaitUntilFull(), states_.values.WaitUntilFull();
    for (bool is_first = true, is_last = false; !is_last; is_first = false) {
      Dots dots;
      Logits elements;
      Softmax::Factors factors;
      WgmmaFence(), StartFromOrigin(dots), StartProduct(product, P, 0);
      is_last = BeginStep<1>(dots, elements, factors, [&](const float (&of_sums)[2]) {
        Rescale(out, of_sums);
#pragma unroll
        for (int second = 0; second < 2; ++second)
          pending.of_values[second] *= of_sums[second], pending.of_total[second] *= of_sums[second];
      });
      if (!is_last) states_.keys.WaitUntilFull();
      WgmmaWait<0>(product);
      if (!is_first) states_.values.Release();
      states_.values.WaitUntilFull();
      Weigh(elements, factors, P);
      Add(product, pending, 0, out);
      pending = factors;
    }
    WgmmaFence(), StartProduct(product, P, 0), WgmmaWait<0>(product);
    states_.values.Release();
    Add(product, pending, 0, out);
  }

  INLINE void StartFromOrigin(Dots& dots) const {
#if HAS_INT8_LOGITS
    if (kOrigin) SetFromUnsignedBytes(dots, SharedAddress(shared_.full_bytes));
#endif
    StartDots(dots, shared_.key[states_.keys.stage()].From(0), /*adds=*/kOrigin > 0);
  }

  // Says whether the tile is its item's last. So many later products may still be running.
  template <int kPending, typename Rescaling>
  INLINE bool BeginStep(Dots& dots, Logits& elements, Softmax::Factors& factors,
                        const Rescaling& rescale) {
    Visible visible;
    const uint32_t flags = ReadStep(visible);
    const bool is_partial = flags > kIsLast;
#if HAS_INT8_LOGITS
    const TileScales scales(shared_, states_);
    const float of_lane = scales.OfLane(), of_values = scales.OfValues();
    const bool is_usual = __all_sync(~0u, !is_partial & (fminf(of_lane, of_values) > 0) &
                                              softmax_.IsModest(of_lane * (127 * 127 * kHeadSize)));
    float peaks[2];
    WgmmaWait<kPending>(dots), states_.keys.Release();
    if (is_usual) {
      coding_ = {of_lane, kOrigin, /*is_subnormal=*/kOrigin > 0};
      peaks[0] = Softmax::PeakOf(dots, 0, coding_), peaks[1] = Softmax::PeakOf(dots, 1, coding_);
#pragma unroll
      for (int i = 0; i < kKeyTile / 2; ++i)
        elements[i] = kOrigin ? __int_as_float(dots[i]) : float(dots[i]);
    } else {
      coding_ = {};
      scales.MakeLogits<0>(dots, elements, kOrigin);
      if (is_partial) visible.HideOthers(elements);
      peaks[0] = Softmax::PeakOf(elements, 0), peaks[1] = Softmax::PeakOf(elements, 1);
    }
    softmax_.Begin</*kRefines=*/false>(elements, peaks, factors, rescale, [](auto&){},
                                       [](int) { return 0.f; });
    if (!is_usual && __all_sync(~0u, of_values == 0)) {
      softmax_.FoldScales(elements, factors,
                          [&](auto visit) { EndBasicBlock(), scales.ForEachValuePower(visit); });
    } else {
      factors.of_values[0] *= of_values, factors.of_values[1] *= of_values;
    }
#else
    WgmmaWait<kPending>(dots);
#pragma unroll
    for (int i = 0; i < kKeyTile / 2; ++i) elements[i] = dots[i];
    if (is_partial | is_negative_) {
#pragma unroll
      for (int i = 0; i < kKeyTile / 2; ++i)
        elements[i] = is_negative_ ? -elements[i] : elements[i];
      if (is_partial) visible.HideOthers(elements);
    }
    float peaks[] = {Softmax::PeakOf(elements, 0), Softmax::PeakOf(elements, 1)};
    softmax_.Begin</*kRefines=*/true>(
        elements, peaks, factors, rescale,
        [&](const bool (&rows)[2]) {
          MakeExactDots(QueryTile(), shared_.key[states_.keys.stage()], rows,
                        is_negative_ ? 0x80808080 : 0, elements);
          if (Visible again; ReadStep(again) > kIsLast) again.HideOthers(elements);
        },
        [&](int second) {
          return SquaredProducts(QueryTile(), shared_.key[states_.keys.stage()], elements, second);
        });
    states_.keys.Release();
#endif
    return flags & kIsLast;
  }

  INLINE void Weigh(Logits& elements, const Softmax::Factors& factors, Softmax::NarrowP& P) {
    if (kHasInt8Logits) return softmax_.Approximate(elements, coding_, P);
    if (kTakesTurns) TakeTurn(), Pin(elements);
    softmax_.Exponentiate(elements, factors, P, [&](int zero) {
      if (kTakesTurns) PassTurn(zero);
    });
  }

  template <typename AnyProduct>
  INLINE void StartProduct(AnyProduct& product, const Softmax::NarrowP& P, int part) const {
    const SmemDescriptor values = shared_.Values(states_.values.stage()).From(part * kPart);
#pragma unroll
    for (int i = 0; i < kKeyTile / 32; ++i)
      WgmmaOfBytes<E4M3, Element>(product, P[i], values.Columns(i), i > 0);
    WgmmaCommit();
  }

  template <int kCount>
  INLINE void Add(const float (&product)[kCount], const Softmax::Factors& factors, int part,
                  Sums& out) {
#pragma unroll
    for (int i = 0; i < kPart / 2; ++i)
      out[part * kPart / 2 + i] += product[i] * factors.of_values[i / 2 % 2];
    if constexpr (kCount > kPart / 2)
      softmax_.AddTotal(0, product[kPart / 2], factors),
          softmax_.AddTotal(1, product[kPart / 2 + 2], factors);
  }

  INLINE static void Rescale(Sums& out, const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kValueSize / 2; ++i) out[i] *= factors[i / 2 % 2];
  }

  Softmax softmax_;
  Softmax::Coding coding_;
  bool is_negative_;  // FP8 inputs may have such a scale.
};

}  // namespace jax_fattn::hopper::forward
