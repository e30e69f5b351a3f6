// A block makes dquery for some queries of one head, and their scalars for the other passes.
#pragma once

#include "xla_ffi/kernels/sm80/ds.cuh"
#include "xla_ffi/kernels/sm80/key_walk.cuh"

namespace jax_fattn::portable {

class QueryGradient {
 public:
  INLINE explicit QueryGradient(const Params& p) : p_(p), at_(Place::OfBlock(p)), scorer_(p) {}

  INLINE void Run() {
    const Pair<true> queries(FixedAddress());
    queries.CopyQueries(p_, at_.head, at_.first, {0, p_.q_len});
    WalkKeys(
        p_, at_, scorer_,
        [&] {
#pragma unroll
          for (int i = 0; i < 2 * kSlabs; ++i) {
            const int token = min(scorer_.Token(i / 2, i % 2), p_.q_len - 1);
            scalars_[i / 2][i % 2] =
                FindScalars(p_, at_.head, token, scorer_.reach().IsLive(i / 2, i % 2));
          }
          held_.Fetch(p_, at_.head, at_.first);
        },
        [&] { held_.Take(queries); }, [&](const auto&... chunk) { Add(chunk...); });
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) Store(i / 2, i % 2);
  }

 private:
  INLINE int64_t ScalarAt(int token) const { return int64_t{at_.head} * p_.q_len + token; }

  INLINE void Add(const Chunk& chunk, const Pair<false>& tile) {
    Differentiated own(p_, scorer_, chunk, held_, tile, scalars_);
    NarrowP dS[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      headroom_[slab].Fit(own.dS[slab], dquery_.of[slab]);
      Narrow(own.dS[slab], dS[slab]);
#pragma unroll
      for (int second = 0; second < 2; ++second) {
        if (kHasSlopes) scalars_[slab][second].dslope += own.dslopes[slab][second];
        if (kSumsDelta) products_[slab][second] += own.products[slab][second];
      }
    }
    dquery_.Add(dS, tile.head, chunk.number);
  }

  INLINE void Store(int slab, int second) {
    const int token = scorer_.Token(slab, second);
    QueryScalars scalars = scalars_[slab][second];
    const bool is_dead = scalars.lse == Infinity();
    if (kHasSlopes) scalars.dslope = SumOfQuad(is_dead ? 0 : scalars.dslope);
    const float product = kSumsDelta ? SumOfQuad(products_[slab][second]) : 0;
    // The caller adds up the scalars of the splits too.
    const bool is_later = kIsSplit && at_.split > 0;
    if (is_later) scalars = {0, 0, 0, scalars.dslope};
    if (kSumsDelta && !is_dead)
      scalars.delta = product - (p_.dlse && !is_later ? __ldg(p_.dlse + ScalarAt(token)) : 0);
    const auto of_split = [&](int x) {
      return kIsSplit ? x * int(p_.splits.value) + at_.split : x;
    };
    const GradientsInRow<kHeadSize> dquery(p_.dquery, of_split(p_.heads.Quotient(at_.head)),
                                           p_.q_len, p_.heads.value, p_.heads.Remainder(at_.head));
    dquery_.Store(slab, second,
                  is_dead ? 0 : headroom_[slab].Undo(second, scorer_.score().dot_scale()),
                  dquery.At(token), token < p_.q_len);
    if (token < p_.q_len && Lane() % 4 == 0 && Slice() == 0)
      p_.scalars[int64_t{of_split(at_.head)} * p_.q_len + token] = scalars;
  }

  const Params& p_;
  const Place at_;
  Scorer scorer_;
  HeldPair held_;
  QueryScalars scalars_[kSlabs][2];
  float products_[kSlabs][2] = {};
  Headroom headroom_[kSlabs];
  Sums<kHeadSize> dquery_;
};

}  // namespace jax_fattn::portable
