// A block attends some queries of one head.
#ifndef XLA_FFI_KERNELS_SM80_FORWARD_CUH_
#define XLA_FFI_KERNELS_SM80_FORWARD_CUH_

#include "xla_ffi/kernels/common/softmax.cuh"
#include "xla_ffi/kernels/sm80/key_walk.cuh"
#include "xla_ffi/kernels/sm80/products.cuh"

namespace jax_fattn::portable {

class Forward {
  using Softmax = OnlineSoftmax<Element, kChunkTokens, CeilDiv(kValueSize, 16) * 16>;

 public:
  INLINE explicit Forward(const Params& p) : p_(p), at_(Place::OfBlock(p)), scorer_(p) {
#pragma unroll
    for (Softmax& softmax : softmax_)
      (softmax = Softmax(scorer_.scale(), scorer_.scale())).Restart();
  }

  INLINE void Run() {
    const Vectors<kHeadSize, true> queries(FixedAddress());
    queries.Copy(OfQueries<kHeadSize>(p_, p_.query, at_.head), at_.first, {0, p_.q_len});
    WalkKeys(
        p_, at_, scorer_, [] {}, [&] { queries_.Take(queries); },
        [&](const auto&... chunk) { Attend(chunk...); });
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) Store(i / 2, i % 2);
  }

 private:
  INLINE void Attend(const Chunk& chunk, const Pair<false>& tile, int number) {
    Logits logits[kSlabs], unused;
    Weights weights[kSlabs];
    queries_.Dot(tile.head, number, logits);
    uint32_t words[kLaneColumns];
    if (kHasDropout) scorer_.FindDropoutWords(chunk, words);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      scorer_.Finish(chunk, slab, logits[slab], unused);
      if (kFindsMax || is_first_ || !softmax_[slab].TryToWeigh(logits[slab], weights[slab]))
        softmax_[slab].Weigh(logits[slab], weights[slab], out_.of[slab], !is_first_);
      if (kHasDropout) {
        DropWeights<Element>(p_.terms, weights[slab], scorer_.DropoutWordsOf(slab),
                             [&](int j) { return words[j]; });
      }
    }
    out_.Add(weights, tile.value, number);
    is_first_ = false;
  }

  INLINE void Store(int slab, int second) {
    const int token = scorer_.Token(slab, second);
    const bool exists = token < p_.q_len;
    const float sink = p_.sinks ? __ldg(p_.sinks + at_.head) : -Infinity();
    const auto row = WithTerms(p_.terms, softmax_[slab].Finish(second, scorer_.scale(), sink));
    out_.Store(slab, second, row.factor, OfQueries<kValueSize>(p_, p_.out, at_.head).At(token),
               exists);
    const int64_t scalar = int64_t{at_.head} * p_.q_len + token;
    const bool speaks = exists && Lane() % 4 == 0;
    StoreIf(speaks && p_.residual, p_.residual + scalar, row.residual);
    if (kFindsMax) StoreIf(speaks, p_.max_logits + scalar, row.reference);
  }

  const Params& p_;
  const Place at_;
  Scorer scorer_;
  Held<kHeadSize> queries_;
  Softmax softmax_[kSlabs];
  Sums<kValueSize> out_;
  bool is_first_ = true;
};

}  // namespace jax_fattn::portable

#endif  // XLA_FFI_KERNELS_SM80_FORWARD_CUH_
