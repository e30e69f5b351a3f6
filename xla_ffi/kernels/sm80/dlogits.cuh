// What the three backward passes share: a chunk's probabilities, and the gradient of its logits.
#ifndef XLA_FFI_KERNELS_SM80_DLOGITS_CUH_
#define XLA_FFI_KERNELS_SM80_DLOGITS_CUH_

#include "xla_ffi/kernels/common/softmax.cuh"
#include "xla_ffi/kernels/sm80/products.cuh"
#include "xla_ffi/kernels/sm80/scorer.cuh"

namespace jax_fattn::portable {

// The two kinds of vector that a backward pass holds.
struct HeldPair {
  INLINE void Take(const Pair<true>& all) { head.Take(all.head), value.Take(all.value); }

  Held<kHeadSize> head;
  Held<kValueSize> value;
};

struct Differentiated {
  // The first are dropped only where keys are held. The second stop at the cap for the bias.
  Logits probs[kSlabs], dlogits[kSlabs];

  // `scalars_of(slab, second, j)` gives those of an element's query.
  template <typename ScalarsOf>
  INLINE Differentiated(const Params& p, const Scorer& scorer, const Chunk& chunk,
                        const HeldPair& held, const Pair<false>& tile,
                        const ScalarsOf& scalars_of) {
    held.head.Dot(tile.head, chunk.number, probs),
        held.value.Dot(tile.value, chunk.number, dlogits);
    uint32_t words[kLaneColumns];
    if (kHasDropout) scorer.FindDropoutWords(chunk, words);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      Logits capped;
      scorer.Finish(chunk, slab, probs[slab], capped);
      if (chunk.is_partial()) Clean(probs[slab], dlogits[slab]);
#pragma unroll
      for (int i = 0; i < 2 * kLaneColumns; ++i) {
        const int second = i / 2 % 2, j = i / 4 * 2 + i % 2;
        const auto [residual, delta] = scalars_of(slab, second, j);
        float &prob = probs[slab][i], &dlogit = dlogits[slab][i];
        prob = Exp2(LessResidual<kHasAddend>(prob, scorer.scale(), residual) * kLog2E);
        if constexpr (kHasDropout) {
          const bool is_kept = p.terms.Keeps(scorer.DropoutWordsOf(slab)[second], words[j]);
          dlogit = prob * (is_kept ? fmaf(dlogit, p.terms.kept_factor, -delta) : -delta);
          if (kHeld == kKeySide && !is_kept) prob = 0;
        } else {
          dlogit = prob * (dlogit - delta);
        }
        if (kHasCap && kPass != kDBias) dlogit *= fmaxf(fmaf(-capped[i], capped[i], 1), 0);
      }
    }
  }

 private:
  // What is hidden may have overflowed, and zero times that is NaN.
  INLINE static void Clean(const Logits& logits, Logits& dprobs) {
#pragma unroll
    for (int i = 0; i < 2 * kLaneColumns; ++i) {
      if (logits[i] == -Infinity()) dprobs[i] = 0;
    }
  }
};

INLINE void Narrow(const Logits& x, Weights& weights) {
#pragma unroll
  for (int i = 0; i < 2 * kLaneColumns; i += 2) SetWeights<Element>(weights, i, x[i], x[i + 1]);
}

}  // namespace jax_fattn::portable

#endif  // XLA_FFI_KERNELS_SM80_DLOGITS_CUH_
