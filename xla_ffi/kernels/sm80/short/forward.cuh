// A block attends one tile of queries, which has all their keys beside it.
#pragma once

#include "xla_ffi/kernels/attention/softmax.cuh"
#include "xla_ffi/kernels/sm80/short/seat_scorer.cuh"

namespace jax_fattn::portable {

// A short backward needs only the remainder of the lse.
inline constexpr bool kKeepsOutput = kKeepsRemainders && !IS_SET(BACKWARD_SUMS_DELTA);
inline constexpr bool kSumsRounded = kKeepsOutput && !kIsExact;

// Says whether the lane's sums have NaN.
INLINE bool AttendSeats(const Params& p, const Sitting& at) {
  using Softmax = OnlineSoftmax<Element, kTile, CeilDiv(kValueSize, 16) * 16>;
  const Pair<false> keys(FixedAddress());
  const Vectors<kHeadSize, false> queries(keys.value.End());
  const auto [seats] = LaneSeats(p, at);
#pragma unroll
  for (const Seat& seat : seats) {
    CopyVector(queries, seat.number, p.query, seat.query_vector, seat.is_query_live);
    CopyKeys(p, seat, keys);
  }
  CpAsyncCommit();
  SeatScorer scorer(p, seats);
  CpAsyncWait();
  __syncthreads();
  if (!__any_sync(~0u, seats[0].has_query || seats[1].has_query)) return false;

  scorer.Settle();
  const Held<kHeadSize> held = Hold(queries);
  Logits logits[kChunks][1], unused;
  ShownQueries shown;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    held.Dot(keys.head, chunk, logits[chunk]);
    scorer.Finish(chunk, logits[chunk][0], unused, &shown);
  }
  Softmax softmax;
  softmax.SetScales(scorer.score(0).scale(), scorer.score(1).scale()), softmax.Restart();
  NarrowP P[kChunks][1];
  float factors[2];
  softmax.Exponentiate(reinterpret_cast<Softmax::Logits&>(logits),
                       reinterpret_cast<Softmax::NarrowP&>(P), Trial(), factors,
                       /*had_trial=*/false);
  if (kSumsRounded) softmax.SumRounded(reinterpret_cast<Softmax::NarrowP&>(P));
  Sums<kValueSize> out;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const uint32_t kept = scorer.Kept(chunk);
#pragma unroll
    for (int i = 0; i < 2 * kLaneColumns; ++i) {
      if (!(kept >> i & 1)) ZeroP<Element>(P[chunk][0], i);
    }
    out.Add(P[chunk], keys.value, chunk);
  }

  const bool has_nan = out.HasNan(0, 0);
#pragma unroll
  for (int second = 0; second < 2; ++second) {
    const Seat& seat = seats[second];
    const float sink = p.sinks ? __ldg(p.sinks + seat.head) : -Infinity();
    const Totals totals =
        shown.Mask(second, softmax.Finish(second, scorer.score(second).scale(), kSumsRounded));
    out.Store<kKeepsOutput>(0, second, FactorOf(totals, sink) * KeptFactor(p.dropout),
                            VectorAt<kValueSize>(p.out, seat.query_vector), seat.has_query,
                            p.remainders.out + uint64_t{seat.query_vector} * kValueSize);
    const bool speaks = seat.has_query && Lane() % 4 == 0;
    StoreScalars<Element, kKeepsRemainders>(speaks, totals, p.lse, p.remainders, seat.scalar(p));
    if (kFindsMax) StoreIf(speaks, p.max_logits + seat.scalar(p), totals.reference);
  }
  return has_nan;
}

INLINE void RunShortForward(const Params& p) {
  const Divisor& steps = p.seating.steps;
  KeepUnitsApart(p, [&](int only) {
    return AttendSeats(p, {steps.Quotient(blockIdx.x), 0, steps.Remainder(blockIdx.x), only});
  });
}

}  // namespace jax_fattn::portable
