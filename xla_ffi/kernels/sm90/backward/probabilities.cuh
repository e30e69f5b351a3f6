// A step's arithmetic between its products: from dot products to probabilities, and on to the
// gradient of the logits.
#ifndef XLA_FFI_KERNELS_SM90_BACKWARD_PROBABILITIES_CUH_
#define XLA_FFI_KERNELS_SM90_BACKWARD_PROBABILITIES_CUH_

#include "xla_ffi/kernels/sm90/backward/findings.cuh"
#include "xla_ffi/kernels/sm90/backward/terms.cuh"

namespace jax_fattn::hopper {

// A float for each of a tile's queries. Each lane loads two, and passes them round.
class ByQuery {
 public:
  INLINE ByQuery(const Params& p, const float* all, const Step& step) {
    const float* own =
        all + p.PlaceOfQuery(ReadAsWarp(step.head), ReadAsWarp(step.first_query)) + 2 * Lane();
    own_[0] = LoadNow(own), own_[1] = LoadNow(own + 1);
  }

  INLINE float Of(int element) const {
    return __shfl_sync(~0u, own_[element % 2], element / 4 * 4 + Lane() % 4);
  }

 private:
  float own_[2];
};

INLINE void SubtractResiduals(const Params& p, const Step& step, Logits& logits, float scale) {
  const auto by_query = [&](const float* all, const auto& subtract) {
    const ByQuery own(p, all, step);
#pragma unroll
    for (int j = 0; j < kQueryTile / 4; ++j) {
      const float x = own.Of(ElementOf(0, j));
      subtract(logits[ElementOf(0, j)], x), subtract(logits[ElementOf(1, j)], x);
    }
  };
  by_query(p.residuals,
           [&](float& logit, float x) { logit = LessResidual<kHasAddend>(logit, scale, x); });
  by_query(p.residual_remainders, [](float& logit, float x) { logit -= x; });
}

// Only a huge residual's remainder shows. Capped probabilities have been made without it.
INLINE void DivideByRemainders(const Params& p, const Step& step, Fragments& probs,
                               Fragments& slopes) {
  const ByQuery remainders(p, p.residual_remainders, step);
  // Those of queries past the end were never written, and must leave their zeros alone.
  const auto factor = [&](int i) { return Exp2(fminf(remainders.Of(i) * -kLog2E, 64)); };
#pragma unroll
  for (int i = 0; i < kQueryTile / 2; i += 2) {
    const float2 by = {factor(i), factor(i + 1)};
    WordOf(probs, i) = Times<Element>(WordOf(probs, i), by.x, by.y);
    WordOf(slopes, i) = Times<Element>(WordOf(slopes, i), by.x, by.y);
  }
}

// Leaves the probabilities in `logits` too.
INLINE void Exponentiate(Logits& logits, float log2_scale, Fragments& probs) {
#pragma unroll
  for (int i = 0; i < kQueryTile / 2; i += 2) {
    logits[i] = Exp2(logits[i] * log2_scale), logits[i + 1] = Exp2(logits[i + 1] * log2_scale);
    WordOf(probs, i) = Pack<Element>(logits[i], logits[i + 1]);
  }
}

// A slope is a probability times the cap's derivative.
INLINE void ExponentiateCapped(const Params& p, float inner_scale, const Logits& dots,
                               const ByQuery& residuals, const Addends& addends, Fragments& probs,
                               Fragments& slopes) {
  float added[8];
#pragma unroll
  for (int first = 0; first < kQueryTile / 2; first += 4) {
    if (kHasAddend && first % 8 == 0) addends.Read(first / 8, added);
    const float of_query[] = {residuals.Of(first), residuals.Of(first + 1)};
#pragma unroll
    for (int i = first; i < first + 4; i += 2) {
      float prob[2], slope[2];
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const float capped = Tanh(dots[i + odd] * inner_scale);
        const float logit = kHasAddend ? fmaf(capped, p.soft_cap, added[i % 8 + odd]) : capped;
        prob[odd] = Exp2(LessResidual<kHasAddend>(logit, p.soft_cap, of_query[odd]) * kLog2E);
        slope[odd] = prob[odd] * fmaf(-capped, capped, 1);
      }
      WordOf(probs, i) = Pack<Element>(prob[0], prob[1]);
      WordOf(slopes, i) = Pack<Element>(slope[0], slope[1]);
    }
  }
}

INLINE float2 PairOf(const Logits& x, int i) { return {x[i], x[i + 1]}; }
INLINE float2 PairOf(const Fragments& x, int i) { return Unpack<Element>(x[i / 8][i / 2 % 4]); }

// `dprobs` have had delta subtracted.
template <typename Slopes>
INLINE void Differentiate(const Slopes& slopes, Logits& dprobs, const Visible& visible,
                          Findings found, Fragments& dlogits) {
  visible.HideOthers(dprobs, 0);  // They can be infinite, and zero times that is NaN.
  if (found.quarterings) {
#pragma unroll
    for (float& dprob : dprobs) dprob *= found.Shrinking();
  }
#pragma unroll
  for (int i = 0; i < kQueryTile / 2; i += 2) {
    const float2 pair = PairOf(slopes, i);
    WordOf(dlogits, i) = Pack<Element>(pair.x * dprobs[i], pair.y * dprobs[i + 1]);
  }
}

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_KERNELS_SM90_BACKWARD_PROBABILITIES_CUH_
