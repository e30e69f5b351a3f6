// What a pass of tangents knows of each query, and how the first one finishes a query.
#pragma once

#include "xla_ffi/kernels/sm80/tangents/walk.cuh"

namespace jax_fattn::portable {

// One scalar for the query of each of a part's elements.
struct ByQuery {
  float of[kLaneColumns];

  INLINE float operator[](int i) const { return of[kHoldsQueries ? i / 2 % 2 : i / 4 * 2 + i % 2]; }
};

class Rows {
 public:
  // The tangents of the logits are taken less a centre. The true one is the lse's tangent, which
  // the first pass knows only if it has run before.
  enum Field { kLse, kDelta, kLog2Remainder, kCentre, kTDelta, kFields };
  // The first pass sums weights as they are multiplied too, so that offsets of the values and of
  // their tangents cancel.
  enum Total { kOfPU, kOfNarrowPU, kOfNarrowP, kTotals };
  // P's rounding costs at most one of the result, which shows only in its next bits.
  static constexpr bool kSumsNarrowP = IS_SET(HAS_CENTRES) && kMoving.value;

  INLINE void Find(const TangentParams& p, const Scorer& scorer) {
#pragma unroll
    for (int row = 0; row < 2 * kSlabs * kHoldsQueries; ++row) {
      const int64_t at = PlaceOf(p, scorer, row);
      const QueryScalars own =
          kPass == kTangent
              ? QueryScalars{__ldg(p.lse + at), 0, -kLog2E * __ldg(p.remainders.lse + at), 0}
              : p.scalars[at];
      const QueryScalars moved =
          kPass == kTangent ? QueryScalars{0, 0, 0, 0} : p.tangents.scalars[at];
      const bool is_live = fabsf(own.lse) != Infinity() && scorer.reach().IsLive(row / 2, row % 2);
      own_[kLse][row] = is_live ? own.lse : Infinity();
      own_[kLog2Remainder][row] = is_live ? own.log2_remainder : 0;
      own_[kDelta][row] = own.delta, own_[kCentre][row] = moved.lse,
      own_[kTDelta][row] = moved.delta;
      // Without a sum of P U, nothing would take the centre back.
      if (IS_SET(HAS_CENTRES) && kMovesLogits) own_[kCentre][row] = __ldg(p.tangents.centres + at);
      uncentred_ |= is_live << row, are_usual_ &= !is_live || fabsf(own.lse) < kHugeLse;
    }
    are_usual_ = __all_sync(~0u, are_usual_);
  }

  // Then one fused product gives each exponent.
  INLINE bool AreUsual(const Chunk& chunk) const {
    if (kIsWide<Element> || kHoldsQueries) return !kIsWide<Element> && are_usual_;
    const auto own = PassingScalars(chunk.stage, false);
    return __all_sync(~0u,
                      fabsf(own.Of(chunk.number * kChunkTokens + Lane(), own.kLse)) < kHugeLse);
  }

  INLINE ByQuery Read(Field field, const Chunk& chunk, int slab) const {
    if (kHoldsQueries) return {{own_[field][2 * slab], own_[field][2 * slab + 1]}};
    ByQuery all;
    PassingScalars(chunk.stage, field >= kCentre)
        .Read(ScalarTile<kTile>::Field(field % kCentre), chunk.number, all.of);
    return all;
  }

  INLINE bool IsLive(int slab, int second) const {
    return own_[kLse][2 * slab + second] != Infinity();
  }

  // Where keys or their tangents share an offset, the logits' tangents do, and would lose their
  // digits to it when they are narrowed. So a row's centre is the mean of the first that it sees.
  INLINE void Centre(int slab, const Logits& P, Logits& moved) {
    if (!__any_sync(~0u, uncentred_ >> 2 * slab & 3)) return;
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int row = 2 * slab + second;
      float sum = 0, count = 0;
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j) {
        if (P[ElementOf(second, j)] > 0) sum += moved[ElementOf(second, j)], ++count;
      }
      sum = SumOfQuad(sum), count = SumOfQuad(count);
      const bool is_found = uncentred_ >> row & 1 && count > 0;
      const float centre = is_found ? __fdividef(sum, count) : 0;
      own_[kCentre][row] += centre, uncentred_ &= ~(is_found << row);
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j) moved[ElementOf(second, j)] -= centre;
    }
  }

  INLINE void Add(Total total, int slab, const Logits& weights) {
#pragma unroll
    for (int i = 0; i < 2 * kLaneColumns; i += 2) {
      const float2 pair = total == kOfPU ? float2{weights[i], weights[i + 1]}
                                         : AsMultiplied(weights[i], weights[i + 1]);
      totals_[total][2 * slab + i / 2 % 2] += pair.x + pair.y;
    }
  }

  // Finishes the sums, after which the centres are the true ones. Says whether those that it had
  // were so far off that they cost the warp's results their digits.
  INLINE bool SubtractOutputs(const TangentParams& p, const Scorer& scorer,
                              Sums<kValueSize>& sums) {
    float of_outputs = 0, of_results = 0;  // These are squared norms.
#pragma unroll
    for (int row = 0; row < 2 * kSlabs * kMovesLse; ++row) {
      const int slab = row / 2, second = row % 2;
      const int64_t at = PlaceOf(p, scorer, row), byte = ByteOf(p, scorer, row);
      const float* const moved = p.tangents.weighted_sinks;
      const float by_sink =
          (moved ? __ldg(moved + at) : 0) - SinkWeight(p, at) * own_[kCentre][row];
      const float weight = -(SumOfQuad(totals_[kOfNarrowPU][row]) + by_sink) *
                           __ldg(p.remainders.factor + at) / KeptFactor(p.dropout);
      const float square =
          sums.AddOutput(slab, second, weight, p.out + byte, p.remainders.out + byte / 2);
      own_[kCentre][row] += SumOfQuad(totals_[kOfPU][row]) + by_sink;
      if (!IsLive(slab, second)) continue;
      of_outputs += weight * weight * square;
#pragma unroll
      for (int j = 0; j < CeilDiv(kValueSize, 16) * 4; ++j)
        of_results += sums.of[slab][ElementOf(second, j)] * sums.of[slab][ElementOf(second, j)];
    }
    return SumOfWarp(of_outputs - kMostCancelled * kMostCancelled * of_results) > 0;
  }

  INLINE void Restart(Sums<kValueSize>& sums) {
    uncentred_ = 0;
#pragma unroll
    for (int row = 0; row < 2 * kSlabs; ++row) {
      if (!IsLive(row / 2, row % 2)) own_[kCentre][row] = 0;
      totals_[kOfPU][row] = totals_[kOfNarrowPU][row] = totals_[kOfNarrowP][row] = 0;
#pragma unroll
      for (int j = 0; j < CeilDiv(kValueSize, 16) * 4; ++j)
        sums.of[row / 2][ElementOf(row % 2, j)] = 0;
    }
  }

  // Stores the tangents of the output and the lse.
  INLINE void Store(const TangentParams& p, const Scorer& scorer, int slab, int second,
                    Sums<kValueSize>& sums) const {
    const Tangents& t = p.tangents;
    const int row = 2 * slab + second;
    const int64_t at = PlaceOf(p, scorer, row), byte = ByteOf(p, scorer, row);
    // Rounding has changed the sum of P by this share. The rest of the sums has no offset to
    // magnify it.
    const float of_keys = 1 - SinkWeight(p, at);
    const float excess =
        kSumsNarrowP ? (SumOfQuad(totals_[kOfNarrowP][row]) - of_keys) / fmaxf(of_keys, kLeastShare)
                     : 0;
    const float factor =
        KeptFactor(p.dropout) / (1 + fminf(fmaxf(excess, -kMostExcess), kMostExcess));
    const bool is_live = IsLive(slab, second), exists = scorer.Token(slab, second) < p.q_len;
    sums.Store<!kFindsCentres>(slab, second, is_live ? factor : 0, t.out + byte, exists,
                               t.out_remainder + byte / 2);
    StoreIf(exists && Lane() % 4 == 0, t.lse + at, is_live ? own_[kCentre][row] : 0);
  }

 private:
  static constexpr float kMostExcess = 1.f / 256, kLeastShare = 1.f / 16;
  // What is subtracted may be so many times the result, which then has under twice the least error.
  static constexpr float kMostCancelled = 2;

  INLINE static float SinkWeight(const TangentParams& p, int64_t at) {
    return p.tangents.sink_weights ? __ldg(p.tangents.sink_weights + at) : 0;
  }

  INLINE static int64_t ByteOf(const Params& p, const Scorer& scorer, int row) {
    const int token = min(scorer.Token(row / 2, row % 2), p.q_len - 1);
    return OfQueries<kValueSize>(p, p.out, scorer.head()).At(token) - p.out;
  }

  INLINE static float2 AsMultiplied(float x, float y) {
    const auto as_tf32 = [](float z) { return __uint_as_float(NearestTf32(__float_as_uint(z))); };
    if (!kIsWide<Element>) return Unpack<Element>(Pack<Element>(x, y));
    return kIsExact ? float2{x, y} : float2{as_tf32(x), as_tf32(y)};
  }

  INLINE static int64_t PlaceOf(const Params& p, const Scorer& scorer, int row) {
    return int64_t{scorer.head()} * p.q_len + min(scorer.Token(row / 2, row % 2), p.q_len - 1);
  }

  float own_[kFields][2 * kSlabs], totals_[kTotals][2 * kSlabs] = {};
  uint32_t uncentred_ = 0;  // A bit for each row.
  bool are_usual_ = true;
};

}  // namespace jax_fattn::portable
