// The online softmax of a lane's two rows.
//
// P is relative to a reference, which need not be the greatest logit so far, only not far
// below it. So most tiles skip the maximum and the rescaling: their sums show if a weight grew
// large. Each row decides that alone, so it adds no dependence on its neighbours.
#pragma once

#include "xla_ffi/kernels/attention/remainders.cuh"
#include "xla_ffi/kernels/common/mma.cuh"

namespace jax_fattn {

// What a lane's weights would add up to under the old references, if that was tried.
struct Trial {
  float sums[2] = {kLargestFloat, kLargestFloat};
};

// With kRows of one, the lane's second row stays empty.
template <typename Element, int kKeyTile, int kValueSize, int kRows = 2>
class OnlineSoftmax {
  // This bounds the sum of one lane's weights in a tile. It leaves room for a weight in float16,
  // and for sums of values.
  static constexpr float kLargestSum = kIsHalf<Element> ? 1 << 15 : 1 << 24;
  static constexpr float kLargestOffset = 4096;

 public:
  using Logits = float[kKeyTile / 2];
  using NarrowP = Narrowed<Element, kKeyTile>;
  using Sums = float[kValueSize / 2];

  INLINE void SetScales(float first, float second) {
    scales_[0] = ScaleForExp2(first);
    scales_[1] = ScaleForExp2(second);
  }

  INLINE void Restart() {
    reference_[0] = reference_[1] = -Infinity();
    total_[0] = total_[1] = rounded_[0] = rounded_[1] = 0;
  }

  // Keeps the references. If that will not do for some row of the warp, the state stays as it is.
  INLINE bool TryToExponentiate(const Logits& logits, NarrowP& P, Trial& trial) {
    if (__any_sync(~0u, Try(logits, P, trial))) return false;
    return Accept(trial), true;
  }

  // These are its two halves. The first says whether this lane's weights grew too large.
  INLINE bool Try(const Logits& logits, NarrowP& P, Trial& trial) const {
    const float offsets[] = {Offset(0), Offset(1)};
    Fill(P, trial.sums, [&](int i, int second) {
      return Exp2(fmaf(logits[i], scales_[second], offsets[second]));
    });
    return fmaxf(trial.sums[0], trial.sums[1]) > kLargestSum;
  }
  INLINE void Accept(const Trial& trial) { total_[0] += trial.sums[0], total_[1] += trial.sums[1]; }

  // The same trial, of integers that have a scale for each four of the lane's columns.
  // `keep(element, low, high)` gets the weights of an even element and the next.
  template <typename Keep>
  INLINE bool TryIntegers(const int (&dots)[kKeyTile / 2], const float (&units)[kKeyTile / 16],
                          const Keep& keep) {
    const float offsets[] = {Offset(0), Offset(1)};
    Trial trial;
    ForEachPair(trial.sums, keep, [&](int i, int second) {
      return Exp2(fmaf(dots[i], units[i / 8] * scales_[second], offsets[second]));
    });
    if (__any_sync(~0u, fmaxf(trial.sums[0], trial.sums[1]) > kLargestSum)) return false;
    return Accept(trial), true;
  }

  // Bounds a trial's sums by the greatest logits, for a caller with no registers to keep both the
  // logits and P.
  INLINE bool MayFail(const Logits& logits, Trial& trial) const {
#pragma unroll
    for (int second = 0; second < kRows; ++second) {
      float peak = logits[ElementOf(second, 0)];
#pragma unroll
      for (int j = 1; j < kKeyTile / 4; ++j) peak = fmaxf(peak, logits[ElementOf(second, j)]);
      trial.sums[second] = Exp2(fmaf(peak, scales_[second], Offset(second))) * (kKeyTile / 4);
    }
    return fmaxf(trial.sums[0], trial.sums[1]) > kLargestSum;
  }

  // Moves the references of the rows that failed the trial up to their greatest logits, and gives
  // the factors for what has been summed. Any other row gets the very bits of its trial. A caller
  // that knows that there was no trial spares the lanes their votes.
  INLINE void Exponentiate(const Logits& logits, NarrowP& P, Trial trial, float (&factors)[2],
                           bool had_trial = true) {
    float bases[2], offsets[2];
    factors[1] = 1;
#pragma unroll
    for (int second = 0; second < kRows; ++second) {
      float peaks[] = {reference_[second], logits[ElementOf(second, 0)]};
#pragma unroll
      for (int j = 1; j < kKeyTile / 4; ++j)
        peaks[j % 2] = fmaxf(peaks[j % 2], logits[ElementOf(second, j)]);
      const float peak = MaxOfQuad(fmaxf(peaks[0], peaks[1]));
      const bool moves = !had_trial || IsAnyInQuad(trial.sums[second] > kLargestSum);
      bases[second] = !moves || peak == -Infinity() ? 0 : peak;
      offsets[second] = moves ? 0 : Offset(second);
      factors[second] = moves ? Exp2((reference_[second] - bases[second]) * scales_[second]) : 1;
      if (moves) reference_[second] = peak;
    }
    // The base is subtracted first, since a huge logit's rounding in a fused product could
    // overflow.
    float sums[2];
    Fill(P, sums, [&](int i, int second) {
      return Exp2(fmaf(logits[i] - bases[second], scales_[second], offsets[second]));
    });
    total_[0] = total_[0] * factors[0] + sums[0], total_[1] = total_[1] * factors[1] + sums[1];
    rounded_[0] *= factors[0], rounded_[1] *= factors[1];
  }

  // The remainders need this once for each tile: it sums its weights as they are multiplied.
  INLINE void SumRounded(const NarrowP& P) {
    const uint32_t one = kIsWide<Element> ? __float_as_uint(1) : Pack<Element>(1, 1);
    float sums[4] = {};
#pragma unroll
    for (const auto& words : P) {
      uint32_t taken[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) taken[i] = kIsWide<Element> ? NearestTf32(words[i]) : words[i];
      MmaSync<Element>(sums, taken, {one, one});
    }
    // Each of a row's four lanes has the whole sum.
    rounded_[0] += sums[0] / 4, rounded_[1] += sums[2] / 4;
  }

  // This is the same by plain additions, for a warp that would wait for others' products.
  INLINE void AddRounded(const NarrowP& P) {
#pragma unroll
    for (const auto& words : P) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = Unpack<Element>(words[i]);
        rounded_[i % 2] += pair.x + pair.y;
      }
    }
  }

  template <int kCount>
  INLINE static void Rescale(float (&sums)[kCount], const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= factors[i / 2 % 2];
  }

  INLINE Totals Finish(int second, float scale, bool has_summed_rounded) const {
    const float total = SumOfQuad(total_[second]);
    return {__fmul_rn(reference_[second], scale), total,
            has_summed_rounded ? SumOfQuad(rounded_[second]) : total};
  }

 private:
  // Any visible key overflows in a row that has seen none, and in one whose offset is so large that
  // its rounding would weigh this tile unlike the others.
  INLINE float Offset(int second) const {
    const float offset = -reference_[second] * scales_[second];
    return fabsf(offset) < kLargestOffset ? offset : kLargestFloat;
  }

  template <typename Weight>
  INLINE static void Fill(NarrowP& P, float (&sums)[2], const Weight& weight) {
    ForEachPair(
        sums, [&](int i, float low, float high) { SetP<Element>(P, i, low, high); }, weight);
  }

  template <typename Keep, typename Weight>
  INLINE static void ForEachPair(float (&sums)[2], const Keep& keep, const Weight& weight) {
#pragma unroll
    for (int i = 0; i < kKeyTile / 2; i += 2) {
      const int second = i / 2 % 2;
      const float low = second < kRows ? weight(i, second) : 0;
      const float high = second < kRows ? weight(i + 1, second) : 0;
      sums[second] = i < 4 || second >= kRows ? low + high : sums[second] + (low + high);
      keep(i, low, high);
    }
  }

  float scales_[2];
  float reference_[2];           // It is unscaled.
  float total_[2], rounded_[2];  // These sum this lane's columns.
};

// Beyond this, an lse's rounding in a fused product would show in the probabilities.
inline constexpr float kHugeLse = 1024;

// Subtracts the lse from a backward's logit. Rounded as above is the greatest logit, which so
// cancels however large it is. After another engine's forward, the bound at least keeps the
// probability finite. The lse's remainder is still to be subtracted: it counts the logits that tie.
template <bool kIsScaled>
INLINE float LessLse(float logit, float scale, float lse) {
  return MinOrNan((kIsScaled ? logit : __fmul_rn(logit, scale)) - lse, 0);
}

}  // namespace jax_fattn
