// A block makes every gradient of its units. It has whole rows of P, so it sums delta from its
// terms, and never reads the output.
#pragma once

#include "xla_ffi/kernels/attention/softmax.cuh"
#include "xla_ffi/kernels/sm80/short/seat_scorer.cuh"
#include "xla_ffi/kernels/sm80/short/turned.cuh"

namespace jax_fattn::portable {

class ShortBackward {
  static constexpr bool kHasSteps = IS_SET(HAS_STEPS), kStoresDBias = IS_SET(STORES_DBIAS);
  static constexpr bool kKeepsDP = kChunks <= 2;  // Else it is made twice, for lack of registers.
  static_assert(!kHasSteps || !kStoresDBias, "a seat must keep its line of dbias");

 public:
  INLINE explicit ShortBackward(const Params& p)
      : p_(p),
        keys_(FixedAddress()),
        queries_(keys_.value.End()),
        P_(queries_.value.End()),
        dS_(P_.End()) {}

  INLINE void Run() {
    const int tile = blockIdx.x;
#pragma unroll 1
    for (int round = 0; round < (kStoresDBias ? p_.seating.rounds : 1); ++round) {
      if (round > 0) __syncthreads();
      KeepUnitsApart(p_, [&](int only) { return RunRound({tile, round, 0, only}); });
    }
#pragma unroll
    for (int second = 0; second < 2 * kStoresDBias; ++second)
      StoreDBias(LaneSeats(p_, {tile, 0, 0, kEveryUnit}).both[second], second);
  }

 private:
  // Says whether the lane's sums have NaN.
  INLINE bool RunRound(Sitting at) {
    Sums<kHeadSize> dkey;
    Sums<kValueSize> dvalue;
    Headroom headroom;
#pragma unroll 1
    for (;; ++at.step) {
      const bool is_last = !kHasSteps || at.step == p_.seating.steps.value - 1;
      const LaneSeats own(p_, at);
      const auto& seats = own.both;
#pragma unroll
      for (const Seat& seat : seats) {
        CopyVector(queries_.head, seat.number, p_.query, seat.query_vector, seat.is_query_live);
        CopyVector(queries_.value, seat.number, p_.dout, seat.query_vector, seat.is_query_live);
        if (at.step == 0) CopyKeys(p_, seat, keys_);
      }
      CpAsyncCommit();
      SeatScorer scorer(p_, seats);
      bool has_nan = ServeQueries(seats, scorer, /*adds_to_dbias=*/at.only == kEveryUnit);
      __syncthreads();

      const auto store = [&](auto& sums, auto vector_of, auto factor_of) {
        has_nan |= sums.HasNan(0, 0);
#pragma unroll
        for (int second = 0; second < 2; ++second) {
          const Seat& seat = seats[second];
          sums.Store(0, second, seat.is_key_live ? factor_of(second) : 0,
                     vector_of(seat.key_vector), seat.has_key);
        }
      };
      AddTurned(P_, queries_.value, dvalue, [](Logits&) {});
      if (is_last) {
        store(
            dvalue, [&](uint32_t i) { return VectorAt<kValueSize>(p_.dvalue, i); },
            [&](int) { return KeptFactor(p_.dropout); });
      }
      AddTurned(dS_, queries_.head, dkey, [&](Logits& dS) { headroom.Fit(dS, dkey.of[0]); });
      if (is_last) {
        store(
            dkey, [&](uint32_t i) { return VectorAt<kHeadSize>(p_.dkey, i); },
            [&](int second) { return headroom.Undo(second, scorer.score(second).dot_scale()); });
        return has_nan;
      }
      __syncthreads();
    }
  }

  template <int kSize, typename Fit>
  INLINE static void AddTurned(const Turned& weights, const Vectors<kSize, false>& vectors,
                               Sums<kSize>& sums, const Fit& fit) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      NarrowP narrow[1];
      weights.Read(chunk, narrow[0], fit);
      sums.Add(narrow, vectors, chunk);
    }
  }

  INLINE QueryScalars ScalarsOf(const Seat& seat) const {
    const auto own = [&](const float* all) {
      return all && seat.is_query_live ? __ldg(all + seat.scalar(p_)) : 0;
    };
    const float lse = own(p_.lse), remainder = own(p_.remainders.lse), dlse = own(p_.dlse);
    if (lse == -Infinity() || seat.seen.begin >= seat.seen.end) return {Infinity(), 0, 0, 0};
    return {lse, -dlse, -remainder * kLog2E, 0};
  }

  // Makes dquery and the scalars, and leaves P and dS for the warps that have the keys.
  INLINE bool ServeQueries(const Seat (&seats)[2], SeatScorer& scorer, bool adds_to_dbias) {
    QueryScalars scalars[] = {ScalarsOf(seats[0]), ScalarsOf(seats[1])};
    CpAsyncWait();
    __syncthreads();
    scorer.Settle();

    Logits P[kChunks][1], derivatives[kChunks], dP[kChunks][1];
    const Held<kHeadSize> queries = Hold(queries_.head);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      queries.Dot(keys_.head, chunk, P[chunk]);
      scorer.Finish(chunk, P[chunk][0], derivatives[chunk]);
#pragma unroll
      for (int i = 0; i < 2 * kLaneColumns; ++i) {
        const int second = i / 2 % 2;
        float& x = P[chunk][0][i];
        const float below =
            LessLse<kHasAddend>(x, scorer.score(second).scale(), scalars[second].lse);
        // Even an lse of NaN must leave the keys of other units alone.
        x = x == -Infinity() ? 0 : Exp2(fmaf(below, kLog2E, scalars[second].log2_remainder));
      }
    }

    const Held<kValueSize> dout = Hold(queries_.value);
    uint32_t kept[kChunks];
    float products[2] = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      dout.Dot(keys_.value, chunk, dP[chunk]);
      kept[chunk] = scorer.Kept(chunk);
      Logits dropped;
#pragma unroll
      for (int i = 0; i < 2 * kLaneColumns; ++i) {
        dropped[i] = kept[chunk] >> i & 1 ? P[chunk][0][i] : 0;
        // What is hidden may have overflowed, and zero times that is NaN.
        if (dropped[i] != 0) products[i / 2 % 2] += dropped[i] * dP[chunk][0][i];
      }
      P_.Write(chunk, dropped);
    }
#pragma unroll
    for (int second = 0; second < 2; ++second)
      scalars[second].delta += SumOfQuad(products[second]) * KeptFactor(p_.dropout);

    Sums<kHeadSize> dquery;
    Headroom headroom;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (!kKeepsDP) dout.Dot(keys_.value, chunk, dP[chunk]);
      Logits& dS = dP[chunk][0];
#pragma unroll
      for (int i = 0; i < 2 * kLaneColumns; ++i) {
        const int second = i / 2 % 2, j = i / 4 * 2 + i % 2;
        const float prob = P[chunk][0][i];
        const float rest =
            LessDelta(p_.dropout, kept[chunk] >> i & 1, dS[i], scalars[second].delta);
        dS[i] = prob == 0 ? 0 : prob * rest;
        if (kStoresDBias && adds_to_dbias) dbias_[chunk][i] += dS[i];
        if (kHasSlopes) scalars[second].dslope -= dS[i] * fabsf(scorer.Distance(chunk, second) - j);
        if (!kIsLinear && prob != 0) dS[i] *= derivatives[chunk][i];
      }
      dS_.Write(chunk, dS);
      NarrowP narrow[1];
      headroom.Fit(dS, dquery.of[0]), Narrow(dS, narrow[0]);
      dquery.Add(narrow, keys_.head, chunk);
    }

    const bool has_nan = dquery.HasNan(0, 0);
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const Seat& seat = seats[second];
      QueryScalars& own = scalars[second];
      const float factor = headroom.Undo(second, scorer.score(second).dot_scale());
      dquery.Store(0, second, own.lse == Infinity() ? 0 : factor,
                   VectorAt<kHeadSize>(p_.dquery, seat.query_vector), seat.has_query);
      if (kHasSlopes) own.dslope = SumOfQuad(own.dslope);
      if (p_.scalars && seat.has_query && Lane() % 4 == 0) p_.scalars[seat.scalar(p_)] = own;
    }
    return has_nan;
  }

  INLINE void StoreDBias(const Seat& seat, int second) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int key = chunk * kChunkTokens + FirstColumnOfLane() - seat.first_key_seat;
      if (!seat.is_vector || key <= -kLaneColumns || key >= p_.kv_len) continue;
      float x[kLaneColumns];
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j) x[j] = dbias_[chunk][ElementOf(second, j)];
      // A narrow unit's keys move to the first columns. Those of other units are zero.
#pragma unroll
      for (int half = kLaneColumns / 2; half > 0 && kSharesTile; half /= 2) {
#pragma unroll
        for (int j = 0; j < half; ++j) x[j] += 1 << p_.seating.shift <= half ? x[j + half] : 0;
      }
      StoreToDBias(p_, seat.dbias_head, seat.dbias_line, max(key, 0), x);
    }
  }

  const Params& p_;
  const Pair<false> keys_, queries_;
  const Turned P_, dS_;
  Logits dbias_[kChunks] = {};
};

}  // namespace jax_fattn::portable
