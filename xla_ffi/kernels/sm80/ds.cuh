// What the three backward passes share: a chunk's probabilities, and the gradient of its logits.
#pragma once

#include "xla_ffi/kernels/attention/softmax.cuh"
#include "xla_ffi/kernels/sm80/narrowing.cuh"
#include "xla_ffi/kernels/sm80/products.cuh"
#include "xla_ffi/kernels/sm80/scorer.cuh"

namespace jax_fattn::portable {

// The two kinds of vector that a backward pass holds.
struct HeldPair {
  INLINE void Take(const Pair<true>& all) { head.Take(all.head), value.Take(all.value); }

  Held<kHeadSize> head;
  Held<kValueSize> value;
};

// A float32 bias of one line may be a cumulative sum, as a forget gate is. Its gradient then adds
// up the errors of all the rows' deltas, so the later passes get one that is summed from its terms.
inline constexpr bool kSumsDelta = kPass == kDQuery && kIsWide<Bias> && !kBiasHasLines;

struct Differentiated {
  // P is dropped only where keys are held. For dbias, dS stops before the transform.
  Logits P[kSlabs], dS[kSlabs];
  // These sum the lane's share of each row. The second are the probabilities times their gradient.
  float dslopes[kSlabs][2] = {}, products[kSlabs][2] = {};

  // `scalars_of(slab, second, j)` gives those of an element's query.
  template <typename ScalarsOf>
  INLINE Differentiated(const Params& p, const Scorer& scorer, const Chunk& chunk,
                        const HeldPair& held, const Pair<false>& tile,
                        const ScalarsOf& scalars_of) {
    held.head.Dot(tile.head, chunk.number, P), held.value.Dot(tile.value, chunk.number, dS);
    uint32_t words[kLaneColumns];
    if (kHasDropout) scorer.FindDropoutWords(chunk, words);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      Logits derivatives;
      scorer.Finish(chunk, slab, P[slab], derivatives);
      if (chunk.is_partial()) Clean(P[slab], dS[slab], derivatives);
#pragma unroll
      for (int i = 0; i < 2 * kLaneColumns; ++i) {
        const int second = i / 2 % 2, j = i / 4 * 2 + i % 2;
        const auto [lse, delta, log2_remainder, _] = scalars_of(slab, second, j);
        float &prob = P[slab][i], &ds = dS[slab][i];
        prob = Exp2(
            fmaf(LessLse<kHasAddend>(prob, scorer.score().scale(), lse), kLog2E, log2_remainder));
        const bool is_kept =
            !kHasDropout || p.dropout.Keeps(scorer.DropoutWordsOf(slab)[second], words[j]);
        ds = prob * LessDelta(p.dropout, is_kept, ds, delta);
        if (kHeld == kKeySide && !is_kept) prob = 0;
        if (kSumsDelta) products[slab][second] += fmaf(prob, delta, ds);
        if (kHasSlopes && kPass == kDQuery)
          dslopes[slab][second] -= ds * fabsf(scorer.Distance(chunk, slab, second) - j);
        if (!kIsLinear && kPass != kDBias) ds *= derivatives[i];
      }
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
