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
          for (int i = 0; i < 2 * kSlabs; ++i) FindScalars(i / 2, i % 2);
        },
        [&] { held_.Take(queries); }, [&](const auto&... chunk) { Add(chunk...); });
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) Store(i / 2, i % 2);
  }

 private:
  INLINE int64_t ScalarAt(int token) const { return int64_t{at_.head} * p_.q_len + token; }

  // The dot product of out and dout. The second is rounded as for its product with the values.
  INLINE float ProductAt(int token) const {
    const char* const vector = OfQueries<kValueSize>(p_, p_.out, at_.head).At(token);
    const auto* out = reinterpret_cast<const uint4*>(vector);
    const auto* dout = reinterpret_cast<const uint4*>(p_.dout + (vector - p_.out));
    const auto* remainders =
        reinterpret_cast<const uint2*>(p_.remainders.out + (vector - p_.out) / 2);
    constexpr int kWords = kValueSize * kBytesOf<Element> / 16;
    float sum = 0;
#pragma unroll
    for (int first = 0; first < kWords; first += 4) {
      const int word = first + Lane() % 4;
      const uint4 x = word < kWords ? __ldg(out + word) : uint4{},
                  y = word < kWords ? __ldg(dout + word) : uint4{};
      if constexpr (kIsWide<Element>) {
        const uint32_t xs[] = {x.x, x.y, x.z, x.w}, ys[] = {y.x, y.y, y.z, y.w};
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sum += __uint_as_float(xs[i]) * __uint_as_float(kIsExact ? ys[i] : NearestTf32(ys[i]));
      } else {
        float xs[8], ys[8];
        Restore<Element>(x, word < kWords ? __ldg(remainders + word) : uint2{}, xs);
        Widen<Element>(y, ys);
#pragma unroll
        for (int i = 0; i < 8; ++i) sum += xs[i] * ys[i];
      }
    }
    return SumOfQuad(sum);
  }

  INLINE void FindScalars(int slab, int second) {
    const int token = min(scorer_.Token(slab, second), p_.q_len - 1);
    const auto own = [&](const float* all) { return __ldg(all + ScalarAt(token)); };
    const float lse = own(p_.lse), remainder = own(p_.remainders.lse);
    const float delta = own(p_.remainders.factor) * ProductAt(token) - (p_.dlse ? own(p_.dlse) : 0);
    const bool is_dead = lse == -Infinity() || !scorer_.reach().IsLive(slab, second);
    // With every member given: here NVRTC 13.0 does not zero those that are left out.
    scalars_[slab][second] = is_dead ? QueryScalars{Infinity(), 0, 0, 0}
                                     : QueryScalars{lse, delta, -remainder * kLog2E, 0};
  }

  INLINE void Add(const Chunk& chunk, const Pair<false>& tile, int number) {
    Differentiated own(p_, scorer_, chunk, held_, tile,
                       [&](int slab, int second, int) { return scalars_[slab][second]; });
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
    dquery_.Add(dS, tile.head, number);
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
    if (token < p_.q_len && Lane() % 4 == 0)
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
