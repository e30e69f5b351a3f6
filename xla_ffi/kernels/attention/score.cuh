// The one place where a dot product becomes a logit, in every family and direction:
//
//   logit = score_mod(transform(scale * dot) + bias - slope * |distance|)
//
// A family supplies the bias, the distances and the pairs, and chooses its fast paths by the traits
// below.
#pragma once

#include "xla_ffi/kernels/attention/mods.cuh"
#include "xla_ffi/kernels/attention/score.h"

namespace jax_fattn {

#ifdef BIAS
using Bias = BIAS;
#else
using Bias = Absent;
#endif
inline constexpr bool kHasBias = kBytesOf<Bias> > 0, kBiasHasLines = IS_SET(BIAS_HAS_LINES);
inline constexpr bool kHasKeptKeys = IS_SET(HAS_KEPT_KEYS), kHasSlopes = IS_SET(HAS_SLOPES);
inline constexpr bool kHasScales = IS_SET(HAS_SCALES);
// With an addend, the softmax gets the logits themselves. Without one, it applies the last factor.
inline constexpr bool kHasAddend = kHasBias || kHasSlopes || kHasScoreMod;

struct Logit {
  float value;       // Times Score::scale(), this is the logit.
  float derivative;  // This multiplies dS on its way to dQ and dK.
  float bend;        // The transform's second derivative by the dot product, over its first.
  mod::Modded modded;
};

// A transform is Outer() * Of(Inner() * dot), where a traced scale multiplies Inner().
#ifdef SOFT_CAP
struct Transform {
  static constexpr bool kIsLinear = false;
  INLINE static float Inner(const ScoreParams& p) { return p.constants[SCALE_OVER_SOFT_CAP]; }
  INLINE static float Outer(const ScoreParams& p) { return p.constants[SOFT_CAP]; }
  INLINE static Logit Of(float x) {
    x = kIsWide<Element> ? tanhf(x) : Tanh(x);  // The quick one is good for 16 bits only.
    return {x, fmaf(-x, x, 1), -2 * x};
  }
};
#else
struct Transform {
  static constexpr bool kIsLinear = true;
  INLINE static float Inner(const ScoreParams& p) { return p.scale; }
  INLINE static float Outer(const ScoreParams&) { return 1; }
  INLINE static Logit Of(float x) { return {x, 1}; }
};
#endif
inline constexpr bool kIsLinear = Transform::kIsLinear && kModAdds;

INLINE float TracedScale(const ScoreParams& p, int sequence) {
  return kHasScales ? __int_as_float(__ldg(p.scales.data + sequence * p.scales.stride)) : 1;
}

class Score {
 public:
  Score() = default;
  INLINE explicit Score(const ScoreParams& p, float traced_scale = 1)
      : dot_scale_(Times(p.scale, traced_scale)),
        inner_(Times(Transform::Inner(p), traced_scale)),
        outer_(Transform::Outer(p)) {}

  // The dot products come divided by this positive factor.
  INLINE void Undo(float factor) { inner_ = fmaxf(factor * inner_, kLeastFloat); }

  // This multiplies dQ and dK.
  INLINE float dot_scale() const { return dot_scale_; }
  // This is left for the exponential to apply.
  INLINE float scale() const { return kHasAddend ? 1 : last_factor(); }

  INLINE Logit Of(float dot, float bias, float slope, float distance) const {
    Logit logit = Transform::kIsLinear ? Logit{dot, 1} : Transform::Of(dot * inner_);
    logit.bend *= inner_;
    if (kHasAddend) logit.value = fmaf(logit.value, last_factor(), Addend(bias, slope, distance));
    return logit;
  }

  // Only a family that gives the pair can take a score_mod.
  template <typename Pair>
  INLINE Logit Of(float dot, float bias, float slope, float distance, const Pair& at) const {
    Logit logit = Of(dot, bias, slope, distance);
    const float unscaled = Transform::kIsLinear ? dot : Transform::Of(dot * inner_).value;
    if constexpr (kHasScoreMod && kModAdds) {
      logit.modded = mod::ScoreAt(at, Addend(bias, slope, distance));
      logit.value = fmaf(unscaled, last_factor(), logit.modded.value);
    } else if constexpr (kHasScoreMod) {
      logit.modded = kHasBias || kHasSlopes ? mod::ScoreAt(at, logit.value)
                                            : mod::ScoreAt(at, unscaled, last_factor());
      logit.value = logit.modded.value, logit.derivative *= logit.modded.derivative;
    }
    return logit;
  }

 private:
  INLINE static float Times(float scale, float traced) {
    return kHasScales ? fminf(scale * traced, kLargestFloat) : scale;
  }

  INLINE static float Addend(float bias, float slope, float distance) {
    if (!kHasSlopes) return kHasBias ? bias : -0.f;  // The compiler drops an addition of this zero.
    return kHasBias ? fmaf(fabsf(distance), -slope, bias) : __fmul_rn(fabsf(distance), -slope);
  }

  INLINE float last_factor() const { return Transform::kIsLinear ? inner_ : outer_; }

  float dot_scale_, inner_, outer_;
};

}  // namespace jax_fattn
