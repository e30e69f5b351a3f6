// A step's arithmetic between its products: from dot products to probabilities, and on to the
// gradient of the logits.
#pragma once

#include "xla_ffi/kernels/sm90/backward/findings.cuh"
#include "xla_ffi/kernels/sm90/backward/step_score.cuh"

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

INLINE void SubtractLses(const Params& p, const Step& step, Logits& logits, float scale) {
  const auto by_query = [&](const float* all, const auto& subtract) {
    const ByQuery own(p, all, step);
#pragma unroll
    for (int j = 0; j < kQueryTile / 4; ++j) {
      const float x = own.Of(ElementOf(0, j));
      subtract(logits[ElementOf(0, j)], x), subtract(logits[ElementOf(1, j)], x);
    }
  };
  by_query(p.lses, [&](float& logit, float x) { logit = LessLse<kHasAddend>(logit, scale, x); });
  by_query(p.lse_remainders, [](float& logit, float x) { logit -= x; });
}

// Only a huge lse's remainder shows. Capped probabilities have been made without it.
INLINE void DivideByRemainders(const Params& p, const Step& step, Fragments& P,
                               Fragments& chained_P) {
  const ByQuery remainders(p, p.lse_remainders, step);
  // Those of queries past the end were never written, and must leave their zeros alone.
  const auto factor = [&](int i) { return Exp2(fminf(remainders.Of(i) * -kLog2E, 64)); };
#pragma unroll
  for (int i = 0; i < kQueryTile / 2; i += 2) {
    const float2 by = {factor(i), factor(i + 1)};
    WordOf(P, i) = Times<Element>(WordOf(P, i), by.x, by.y);
    WordOf(chained_P, i) = Times<Element>(WordOf(chained_P, i), by.x, by.y);
  }
}

// Leaves the probabilities in `logits` too.
INLINE void Exponentiate(Logits& logits, float log2_scale, Fragments& P) {
#pragma unroll
  for (int i = 0; i < kQueryTile / 2; i += 2) {
    logits[i] = Exp2(logits[i] * log2_scale), logits[i + 1] = Exp2(logits[i + 1] * log2_scale);
    WordOf(P, i) = Pack<Element>(logits[i], logits[i + 1]);
  }
}

// A slope is a probability times the cap's derivative.
INLINE void ExponentiateCapped(const Params& p, float inner_scale, const Logits& dots,
                               const ByQuery& lses, const Addends& addends, Fragments& P,
                               Fragments& chained_P) {
  float added[8];
#pragma unroll
  for (int first = 0; first < kQueryTile / 2; first += 4) {
    if (kHasAddend && first % 8 == 0) addends.Read(first / 8, added);
    const float of_query[] = {lses.Of(first), lses.Of(first + 1)};
#pragma unroll
    for (int i = first; i < first + 4; i += 2) {
      float prob[2], slope[2];
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const float capped = Tanh(dots[i + odd] * inner_scale);
        const float logit = kHasAddend ? fmaf(capped, p.soft_cap, added[i % 8 + odd]) : capped;
        prob[odd] = Exp2(LessLse<kHasAddend>(logit, p.soft_cap, of_query[odd]) * kLog2E);
        slope[odd] = prob[odd] * fmaf(-capped, capped, 1);
      }
      WordOf(P, i) = Pack<Element>(prob[0], prob[1]);
      WordOf(chained_P, i) = Pack<Element>(slope[0], slope[1]);
    }
  }
}

INLINE float2 PairOf(const Logits& x, int i) { return {x[i], x[i + 1]}; }
INLINE float2 PairOf(const Fragments& x, int i) { return Unpack<Element>(x[i / 8][i / 2 % 4]); }

// `dP` have had delta subtracted.
template <typename ChainedP>
INLINE void Differentiate(const ChainedP& chained_P, Logits& dP, const Visible& visible,
                          Findings found, Fragments& dS) {
  visible.HideOthers(dP, 0);  // They can be infinite, and zero times that is NaN.
  if (found.quarterings) {
#pragma unroll
    for (float& dp : dP) dp *= found.Shrinking();
  }
#pragma unroll
  for (int i = 0; i < kQueryTile / 2; i += 2) {
    const float2 pair = PairOf(chained_P, i);
    WordOf(dS, i) = Pack<Element>(pair.x * dP[i], pair.y * dP[i + 1]);
  }
}

}  // namespace jax_fattn::hopper
