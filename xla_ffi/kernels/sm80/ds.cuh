// What the backward passes share: a chunk's probabilities, and the gradient of its logits.
#pragma once

#include "xla_ffi/kernels/attention/term_sums.cuh"
#include "xla_ffi/kernels/sm80/narrowing.cuh"
#include "xla_ffi/kernels/sm80/products.cuh"
#include "xla_ffi/kernels/sm80/scalars.cuh"
#include "xla_ffi/kernels/sm80/scorer.cuh"

namespace jax_fattn::portable {

// A warp's queries, and their output's cotangents.
struct HeldPair {
  INLINE void Fetch(const Params& p, int of_head, int first) {
    head.Fetch(OfQueries<kHeadSize>(p, p.query, of_head), first, p.q_len);
    value.Fetch(OfQueries<kValueSize>(p, p.dout, of_head), first, p.q_len);
  }
  INLINE void Take(const Pair<true>& all) { head.Take(all.head), value.Take(all.value); }

  Held<kHeadSize> head;
  Held<kValueSize, true> value;
};

// A float32 bias of one line may be a cumulative sum, as a forget gate is. Its gradient then adds
// up the errors of all the rows' deltas, so the later passes get one that is summed from its terms.
inline constexpr bool kSumsDelta = kPass == kDQuery && kIsWide<Bias> && !kBiasHasLines;

// For a warp that holds queries.
struct Differentiated {
  Logits P[kSlabs], dS[kSlabs];  // For dbias, dS stops before the transform.
  // These sum the lane's share of each row. The second are the probabilities times their gradient.
  float dslopes[kSlabs][2] = {}, products[kSlabs][2] = {};

  INLINE Differentiated(const Params& p, const Scorer& scorer, const Chunk& chunk,
                        const HeldPair& held, const Pair<false>& tile,
                        const QueryScalars (&scalars)[kSlabs][2]) {
    held.head.Dot(tile.head, chunk.number, P), held.value.Dot(tile.value, chunk.number, dS);
    uint32_t words[kLaneColumns];
    if (kHasDropout) scorer.FindDropoutWords(chunk, words);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      Logits derivatives;
      Logits of_result;  // This is the gradient of the score_mod's result.
      mod::Modded modded[2 * kLaneColumns];
      scorer.Finish(chunk, slab, P[slab], derivatives, nullptr, modded);
      if (chunk.is_partial()) Clean(P[slab], dS[slab], derivatives);
#pragma unroll
      for (int i = 0; i < 2 * kLaneColumns; ++i) {
        const int second = i / 2 % 2, j = i / 4 * 2 + i % 2;
        const auto [lse, delta, log2_remainder, _] = scalars[slab][second];
        float &prob = P[slab][i], &ds = dS[slab][i];
        prob = Probability(scorer.score(), prob, lse, log2_remainder);
        const bool is_kept =
            !kHasDropout || p.dropout.Keeps(scorer.DropoutWordsOf(slab)[second], words[j]);
        ds = prob * LessDelta(p.dropout, is_kept, ds, delta);
        if (kSumsDelta) products[slab][second] += fmaf(prob, delta, ds);
        of_result[i] = ds;
        const float of_addend = kModAdds || ds == 0 ? ds : ds * modded[i].derivative;
        if (kHasSlopes && kPass == kDQuery)
          dslopes[slab][second] -= of_addend * fabsf(scorer.Distance(chunk, slab, second) - j);
        ds = kPass == kDBias ? of_addend : kIsLinear ? ds : ds * derivatives[i];
      }
      if (Slice() > 0) continue;
      AddToTermGradients<kLaneColumns>(
          p.score, scorer.PlaceOf(chunk, slab), [&](int i) { return of_result[i]; },
          [&](int i) { return modded[i]; });
    }
  }

 private:
  // What is hidden may have overflowed, and zero times that is NaN.
  INLINE static void Clean(const Logits& logits, Logits& dP, Logits& derivatives) {
#pragma unroll
    for (int i = 0; i < 2 * kLaneColumns; ++i) {
      if (logits[i] == -Infinity()) dP[i] = derivatives[i] = 0;
    }
  }
};

}  // namespace jax_fattn::portable
