// A block makes dquery for some queries of one head, and their scalars for the other passes.
//
// A row of the logits' gradient has a known sum, which rounding misses. The excess multiplies what
// the keys have in common. So this pass also sums the keys by their probabilities, takes the excess
// times that mean out of dquery, and adds it to delta.
#ifndef XLA_FFI_KERNELS_SM80_QUERY_GRADIENT_CUH_
#define XLA_FFI_KERNELS_SM80_QUERY_GRADIENT_CUH_

#include "xla_ffi/kernels/sm80/dlogits.cuh"
#include "xla_ffi/kernels/sm80/key_walk.cuh"

namespace jax_fattn::portable {

class QueryGradient {
  static constexpr bool kMayRecentre = !kHasCap;
  static constexpr int kSets = kSlabs * (1 + kMayRecentre);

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

  // Of out and dout. The second is rounded as for its product with the values.
  INLINE float ProductAt(int token) const {
    const auto* out =
        reinterpret_cast<const uint4*>(OfQueries<kValueSize>(p_, p_.out, at_.head).At(token));
    const auto* dout =
        reinterpret_cast<const uint4*>(OfQueries<kValueSize>(p_, p_.dout, at_.head).At(token));
    constexpr int kWords = kValueSize * kBytesOf<Element> / 16;
    float sum = 0;
#pragma unroll
    for (int first = 0; first < kWords; first += 4) {
      const int word = first + Lane() % 4;
      const uint4 x = word < kWords ? __ldg(out + word) : uint4{},
                  y = word < kWords ? __ldg(dout + word) : uint4{};
      const uint32_t xs[] = {x.x, x.y, x.z, x.w}, ys[] = {y.x, y.y, y.z, y.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kIsWide<Element>) {
          sum += __uint_as_float(xs[i]) * __uint_as_float(kIsExact ? ys[i] : NearestTf32(ys[i]));
        } else {
          const float2 a = Unpack<Element>(xs[i]), b = Unpack<Element>(ys[i]);
          sum += a.x * b.x + a.y * b.y;
        }
      }
    }
    sum += __shfl_xor_sync(~0u, sum, 1);
    return sum + __shfl_xor_sync(~0u, sum, 2);
  }

  INLINE void FindScalars(int slab, int second) {
    const int token = min(scorer_.Token(slab, second), p_.q_len - 1);
    const float residual = __ldg(p_.residual + ScalarAt(token)), product = ProductAt(token);
    const float dresidual = p_.dresidual ? __ldg(p_.dresidual + ScalarAt(token)) : 0;
    const float share = p_.shares ? __ldg(p_.shares + ScalarAt(token)) : 1;
    const bool is_dead = residual == -Infinity() || !scorer_.reach().IsLive(slab, second);
    scalars_[slab][second] =
        is_dead ? RowScalars{Infinity(), 0} : RowScalars{residual, product - dresidual};
    excesses_[slab][2 * second] = excesses_[slab][2 * second + 1] =
        is_dead ? 0 : (share - 1) * product - share * dresidual;
  }

  INLINE void Add(const Chunk& chunk, const Pair<false>& tile, int number) {
    const Differentiated own(p_, scorer_, chunk, held_, tile,
                             [&](int slab, int second, int) { return scalars_[slab][second]; });
    Weights weights[kSets];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      Narrow(own.dlogits[slab], weights[slab]);
      if constexpr (kMayRecentre) {
        Narrow(own.probs[slab], weights[kSlabs + slab]);
        AddRowTotals(weights[slab], excesses_[slab]);
      }
    }
    sums_.Add(weights, tile.head, number);
  }

  INLINE void Store(int slab, int second) {
    const int token = scorer_.Token(slab, second);
    RowScalars scalars = scalars_[slab][second];
    const bool is_dead = scalars.residual == Infinity();
    if (kMayRecentre && p_.recentres && !is_dead) {
      const float excess = excesses_[slab][2 * second];
      scalars.delta += excess;
#pragma unroll
      for (int j = 0; j < CeilDiv(kHeadSize, 16) * 4; ++j) {
        const int i = ElementOf(second, j);
        sums_.of[slab][i] -= excess * sums_.of[kSets - kSlabs + slab][i];
      }
    }
    sums_.Store(slab, second, is_dead ? 0 : p_.scale,
                OfQueries<kHeadSize>(p_, p_.dquery, at_.head).At(token), token < p_.q_len);
    if (token < p_.q_len && Lane() % 4 == 0) p_.scalars[ScalarAt(token)] = scalars;
  }

  const Params& p_;
  const Place at_;
  Scorer scorer_;
  HeldPair held_;
  RowScalars scalars_[kSlabs][2];
  float excesses_[kSlabs][4];
  Sums<kHeadSize, kSets> sums_;  // Each slab's dquery, and then its mean keys.
};

}  // namespace jax_fattn::portable

#endif  // XLA_FFI_KERNELS_SM80_QUERY_GRADIENT_CUH_
