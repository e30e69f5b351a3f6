// What the three backward passes share: a chunk's probabilities, and the gradient of its logits.
#pragma once

#include "xla_ffi/kernels/attention/softmax.cuh"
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

INLINE void Narrow(const Logits& x, NarrowP& P) {
#pragma unroll
  for (int i = 0; i < 2 * kLaneColumns; i += 2) SetP<Element>(P, i, x[i], x[i + 1]);
}

// A power of two for each of a slab's rows, by which its logits' gradient fits float16.
class Headroom {
 public:
  // Shrinks `dS`, and where that takes a smaller factor, also what has been summed from them.
  template <int kCount>
  INLINE void Fit(Logits& dS, float (&sums)[kCount]) {
    if (!kIsHalf<Element>) return;
    float peaks[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kLaneColumns; ++i) {
      dS[i] *= factors_[i / 2 % 2];
      peaks[i / 2 % 2] = fmaxf(peaks[i / 2 % 2], fabsf(dS[i]));
    }
    if (!__any_sync(~0u, fmaxf(peaks[0], peaks[1]) > kLargest)) return;
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const float peak = MaxOfQuad(peaks[second]);
      const int exponent = peak > kLargest ? 127 + 12 - (__float_as_int(peak) >> 23) : 0;
      const float step = __int_as_float((127 + exponent) << 23);
      factors_[second] *= step;
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j) dS[ElementOf(second, j)] *= step;
#pragma unroll
      for (int j = 0; j < kCount / 2; ++j) sums[ElementOf(second, j)] *= step;
    }
  }

  // What multiplies a row's sums in place of `scale`.
  INLINE float Undo(int second, float scale) const {
    return kIsHalf<Element> ? scale / factors_[second] : scale;
  }

 private:
  static constexpr float kLargest = 1 << 15;

  float factors_[2] = {1, 1};
};

}  // namespace jax_fattn::portable
