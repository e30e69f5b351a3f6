// The online softmax of a lane's two rows.
//
// Weights are relative to a reference, which need not be the greatest logit so far, only not far
// below it. So most tiles skip the maximum and the rescaling: their sums show if a weight grew
// large.
#ifndef XLA_FFI_KERNELS_COMMON_SOFTMAX_CUH_
#define XLA_FFI_KERNELS_COMMON_SOFTMAX_CUH_

#include "xla_ffi/kernels/common/accumulator.cuh"

namespace jax_fattn {

template <typename Element, int kKeyTile, int kValueSize>
class OnlineSoftmax {
  // Of one lane's weights in a tile. It leaves room for a weight in float16, and for sums of
  // values.
  static constexpr float kLargestSum = kIsHalf<Element> ? 1 << 15 : 1 << 24;

 public:
  using Logits = float[kKeyTile / 2];
  using Weights = Narrowed<Element, kKeyTile>;
  using Sums = float[kValueSize / 2];

  OnlineSoftmax() = default;
  INLINE OnlineSoftmax(float first_scale, float second_scale)
      : scales_{fminf(first_scale * kLog2E, kLargestFloat),
                fminf(second_scale * kLog2E, kLargestFloat)} {}

  INLINE void Restart() { reference_[0] = reference_[1] = -Infinity(), total_[0] = total_[1] = 0; }

  // Keeps the reference. If that will not do for some row of the warp, it changes only `weights`.
  INLINE bool TryToWeigh(const Logits& logits, Weights& weights) {
    const float offsets[] = {Offset(0), Offset(1)};
    float sums[2];
    Fill(weights, sums, [&](int i, int second) {
      return Exp2(fmaf(logits[i], scales_[second], offsets[second]));
    });
    if (__any_sync(~0u, fmaxf(sums[0], sums[1]) > kLargestSum)) return false;
    total_[0] += sums[0], total_[1] += sums[1];
    return true;
  }

  // Moves the reference up to the greatest logit, and rescales what has been summed, if anything.
  INLINE void Weigh(const Logits& logits, Weights& weights, Sums& out, bool has_out) {
    float factors[2];
    Weigh(logits, weights, factors);
    if (has_out) Rescale(out, factors);
  }

  // Leaves the rescaling to the caller.
  INLINE void Weigh(const Logits& logits, Weights& weights, float (&factors)[2]) {
    float bases[2];
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      float peaks[] = {reference_[second], logits[ElementOf(second, 0)]};
#pragma unroll
      for (int j = 1; j < kKeyTile / 4; ++j)
        peaks[j % 2] = fmaxf(peaks[j % 2], logits[ElementOf(second, j)]);
      float peak = fmaxf(peaks[0], peaks[1]);
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));
      bases[second] = peak == -Infinity() ? 0 : peak;
      factors[second] = Exp2((reference_[second] - bases[second]) * scales_[second]);
      reference_[second] = peak;
    }
    // Subtracted first, since a huge logit's rounding in a fused product could overflow.
    float sums[2];
    Fill(weights, sums,
         [&](int i, int second) { return Exp2((logits[i] - bases[second]) * scales_[second]); });
    total_[0] = total_[0] * factors[0] + sums[0], total_[1] = total_[1] * factors[1] + sums[1];
  }

  INLINE static void Rescale(Sums& out, const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kValueSize / 2; ++i) out[i] *= factors[i / 2 % 2];
  }

  struct Row {
    float factor;  // For the sums of values.
    float residual, reference;
  };

  INLINE Row Finish(int second, float scale, float sink) const {
    float total = total_[second];
    total += __shfl_xor_sync(~0u, total, 1);
    total += __shfl_xor_sync(~0u, total, 2);
    const float reference = reference_[second] * scale;
    const float of_sink = sink == -Infinity() ? 0 : Exp2((sink - reference) * kLog2E);
    const float log = kIsWide<Element> ? logf(total) : __logf(total);
    return {total == 0 ? 0 : __fdividef(1, total + of_sink), reference + log, reference};
  }

 private:
  // Any visible key overflows in a row that has seen none, and in one whose offset is so large that
  // its rounding would weigh this tile unlike the others.
  INLINE float Offset(int second) const {
    const float offset = -reference_[second] * scales_[second];
    return fabsf(offset) < 4096 ? offset : kLargestFloat;
  }

  template <typename Weight>
  INLINE static void Fill(Weights& weights, float (&sums)[2], const Weight& weight) {
#pragma unroll
    for (int i = 0; i < kKeyTile / 2; i += 2) {
      const int second = i / 2 % 2;
      const float low = weight(i, second), high = weight(i + 1, second);
      sums[second] = i < 4 ? low + high : sums[second] + (low + high);
      SetWeights<Element>(weights, i, low, high);
    }
  }

  float scales_[2];
  float reference_[2], total_[2];  // Unscaled, and of this lane's columns.
};

// Beyond this, a residual's rounding in a fused product would show in the probabilities.
inline constexpr float kHugeResidual = 1024;

// For a backward. Rounded as above is the greatest logit, which so cancels however large it is.
// After another engine's forward, the bound at least keeps the probability finite.
template <bool kIsScaled>
INLINE float LessResidual(float logit, float scale, float residual) {
  return MinOrNan((kIsScaled ? logit : __fmul_rn(logit, scale)) - residual, 0);
}

}  // namespace jax_fattn

#endif  // XLA_FFI_KERNELS_COMMON_SOFTMAX_CUH_
