// A block attends some queries of one head.
#pragma once

#include "xla_ffi/kernels/attention/merge.cuh"
#include "xla_ffi/kernels/attention/softmax.cuh"
#include "xla_ffi/kernels/sm80/key_walk.cuh"
#include "xla_ffi/kernels/sm80/products.cuh"

namespace jax_fattn::portable {

class Forward {
  using Softmax = OnlineSoftmax<Element, kChunkTokens, CeilDiv(kWidthOf<kValueSize>, 16) * 16>;
  static constexpr bool kSumsRounded = kKeepsRemainders && !kIsExact;

 public:
  INLINE explicit Forward(const Params& p) : p_(p), at_(Place::OfBlock(p)), scorer_(p) {
    scorer_.SetScale(p.heads.Quotient(at_.head));
#pragma unroll
    for (Softmax& softmax : softmax_)
      softmax.SetScales(scorer_.score().scale(), scorer_.score().scale()), softmax.Restart();
  }

  INLINE void Run() {
    const auto queries = Pair<true>(FixedAddress()).head;
    const auto given = OfQueries<kHeadSize>(p_, p_.query, at_.head);
    queries.Copy(given, at_.first, {0, p_.q_len});
    WalkKeys(
        p_, at_, scorer_, [&] { queries_.Fetch(given, at_.first, p_.q_len); },
        [&] { queries_.Take(queries); }, [&](const auto&... chunk) { Attend(chunk...); });
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) Store(i / 2, i % 2);
  }

 private:
  INLINE void Finish(const Chunk& chunk, Logits (&logits)[kSlabs]) {
    Logits unused;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      scorer_.Finish(chunk, slab, logits[slab], unused, &shown_[slab]);
  }

  INLINE void Attend(const Chunk& chunk, const Pair<false>& tile) {
    Logits logits[kSlabs];
    NarrowP P[kSlabs];
    Trial trials[kSlabs];
    bool is_too_large = kFindsMax;
    queries_.Dot(tile.head, chunk.number, logits);
    chunk.is_partial() ? Finish(chunk, logits) : Finish(chunk.AsWhole(), logits);
#pragma unroll
    for (int slab = 0; slab < kSlabs * !kFindsMax; ++slab)
      is_too_large |= softmax_[slab].Try(logits[slab], P[slab], trials[slab]);
    if (__any_sync(~0u, is_too_large)) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        float factors[2];
        softmax_[slab].Exponentiate(logits[slab], P[slab], trials[slab], factors);
        Softmax::Rescale(out_.of[slab], factors);
      }
    } else {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) softmax_[slab].Accept(trials[slab]);
    }
    uint32_t words[kLaneColumns];
    if (kHasDropout) scorer_.FindDropoutWords(chunk, words);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (kSumsRounded) softmax_[slab].SumRounded(P[slab]);
      if (kHasDropout)
        DropP(p_.dropout, P[slab], scorer_.DropoutWordsOf(slab), [&](int j) { return words[j]; });
    }
    out_.Add(P, tile.value, chunk.number);
  }

  INLINE void Store(int slab, int second) {
    const int token = scorer_.Token(slab, second);
    const bool exists = token < p_.q_len;
    const float sink = p_.sinks && !kIsSplit ? __ldg(p_.sinks + at_.head) : -Infinity();
    const Totals totals = shown_[slab].Mask(
        second, softmax_[slab].Finish(second, scorer_.score().scale(), kSumsRounded));
    const float factor = FactorOf(totals, sink) * KeptFactor(p_.dropout);
    const int64_t scalar = int64_t{at_.head} * p_.q_len + token;
    const bool speaks = exists && Lane() % 4 == 0 && Slice() == 0;
    if constexpr (kIsSplit) {
      const int64_t slot = scalar * p_.splits.value + at_.split;
      out_.Store(slab, second, factor, reinterpret_cast<char*>(p_.split_out + slot * kValueSize),
                 exists);
      return StoreSplit(speaks, totals, p_.split_totals + slot);
    }
    char* const vector = OfQueries<kValueSize>(p_, p_.out, at_.head).At(token);
    out_.Store<kKeepsRemainders>(slab, second, factor, vector, exists,
                                 p_.remainders.out + (vector - p_.out) / 2);
    StoreScalars<Element, kKeepsRemainders>(speaks, totals, p_.lse, p_.remainders, scalar);
    if (kFindsMax) StoreIf(speaks, p_.max_logits + scalar, totals.reference);
  }

  const Params& p_;
  const Place at_;
  Scorer scorer_;
  Held<kHeadSize> queries_;
  Softmax softmax_[kSlabs];
  ShownQueries shown_[kSlabs];
  Sums<kValueSize> out_;
};

// A warp merges the splits of one query.
INLINE void MergeSplits(const Params& p) {
  const uint32_t scalar = blockIdx.x * (kMergeThreads / 32) + Warp();
  const int head = p.by_q_len.Quotient(scalar), row = p.heads.Quotient(head);
  if (row >= p.rows) return;
  const int vector =
      (row * p.q_len + p.by_q_len.Remainder(scalar)) * p.heads.value + p.heads.Remainder(head);
  const int splits = p.splits.value;
  for (int first = 0; first < kValueSize; first += kMergedFeatures) {
    Merge<Element>(p, {int(scalar) * splits, 1, splits}, {vector, int(scalar), head},
                   first + 4 * Lane(), [] {});
  }
}

}  // namespace jax_fattn::portable
