// A step's arithmetic between its products: from dot products to probabilities, and on to the
// gradient of the logits.
#pragma once

#include "xla_ffi/kernels/attention/term_sums.cuh"
#include "xla_ffi/kernels/sm90/backward/findings.cuh"
#include "xla_ffi/kernels/sm90/backward/step_score.cuh"

namespace jax_fattn::hopper::backward {

// A float for each of a tile's queries. Each lane loads two, and passes them round.
class ByQuery {
 public:
  INLINE ByQuery(const Params& p, const float* all, const Step& step) {
    const float* own =
        all + p.PlaceOfQuery(ReadAsWarp(step.head), ReadAsWarp(step.first_query)) + 2 * Lane();
    own_[0] = LoadNow(own), own_[1] = LoadNow(own + 1);
  }

  INLINE float Of(int element, float factor = 1) const {
    return __shfl_sync(~0u, own_[element % 2] * factor, element / 4 * 4 + Lane() % 4);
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
  if (kDivision == kAllApart) EndBasicBlock();
  by_query(p.lse_remainders, [](float& logit, float x) { logit -= x; });
}

// Leaves the probabilities in `logits` too.
INLINE void Exponentiate(Logits& logits, float log2_scale, Fragments& P) {
#pragma unroll
  for (int i = 0; i < kQueryTile / 2; i += 2) {
    logits[i] = Exp2(logits[i] * log2_scale), logits[i + 1] = Exp2(logits[i + 1] * log2_scale);
    WordOf(P, i) = Pack<Element>(logits[i], logits[i + 1]);
  }
}

#if WEIGHTS_NEED_LOGIT
using Weighted = BFloat16;  // A weight may be large.
#else
using Weighted = Element;
#endif

// Chained P is P times the score's derivative. Weighted P is for the gradients of a score_mod's
// terms, and has their weight in it if that needs the logit. Only a huge lse's remainder shows.
template <bool kHasHugeLses>
INLINE void ExponentiateChained(const StepScore& score, float scale, const Logits& dots,
                                const ByQuery& lses, const ByQuery& remainders, Fragments& P,
                                Fragments& chained_P, Fragments& weighted_P) {
  Logit logits[8];
#pragma unroll
  for (int first = 0; first < kQueryTile / 2; first += 4) {
    // Scheduled as one block, these would spill.
    if (kHasHugeLses ? first % 8 == 0 && first > 0 : kWeightsNeedLogit && first == 24)
      EndBasicBlock();
    if (first % 8 == 0) score.Apply(first / 8, dots, logits);
    float probs[4];
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const float lse = kHasHugeLses ? lses.Of(first + odd) : 0;
      const float offset = (kHasHugeLses ? remainders : lses).Of(first + odd, -kLog2E);
#pragma unroll
      for (int i = odd; i < 4; i += 2) {
        const Logit& own = logits[first % 8 + i];
        if constexpr (kHasHugeLses) {
          probs[i] = Exp2(fmaf(LessLse<kHasAddend>(own.value, scale, lse), kLog2E, offset));
        } else if constexpr (IS_SET(SCORE_MOD_HAS_FACTOR)) {
          probs[i] = Exp2(fmaf(own.modded.core, own.modded.factor * kLog2E, offset));
        } else {
          probs[i] = Exp2(fmaf(own.value, scale * kLog2E, offset));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const Logit* own = logits + first % 8 + i;
      WordOf(P, first + i) = Pack<Element>(probs[i], probs[i + 1]);
      WordOf(chained_P, first + i) =
          Pack<Element>(probs[i] * own[0].derivative, probs[i + 1] * own[1].derivative);
      const auto weighted = [&](int odd) {
        const float prob = probs[i + odd];
        // A bias or a term of minus infinity may make a weight infinite.
        return kWeightsNeedLogit && prob != 0 ? prob * own[odd].modded.weights[0] : prob;
      };
      if (kSumsTerms) WordOf(weighted_P, first + i) = Pack<Weighted>(weighted(0), weighted(1));
    }
  }
}

template <typename T = Element>
INLINE float2 PairOf(const Logits& x, int i) {
  return {x[i], x[i + 1]};
}
template <typename T = Element>
INLINE float2 PairOf(const Fragments& x, int i) {
  return Unpack<T>(x[i / 8][i / 2 % 4]);
}

// `dP` have had delta subtracted, and are zero where they are hidden.
template <typename WeightedP>
INLINE void SumForTerms(const Params& p, const Place& place, const Score& score, const WeightedP& P,
                        const Logits& dP) {
  AddToTermGradients<kQueryTile / 4, kWeightsNeedLogit>(
      p.score, place,
      [&](int i) {
        const float2 pair = PairOf<Weighted>(P, i & ~1);
        return (i % 2 ? pair.y : pair.x) * dP[i];
      },
      [&](int i) {
        return score.Of(0, 0, 0, 0, place.At(p.score.mod, i / 2 % 2, i / 4 * 2 + i % 2)).modded;
      });
}

// So are these `dP`.
template <typename ChainedP>
INLINE void Differentiate(const ChainedP& chained_P, Logits& dP, Findings found, Fragments& dS) {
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

}  // namespace jax_fattn::hopper::backward
