// A pass's walk over the tiles that its held tokens see, and all that it copies on the way.
#pragma once

#include "xla_ffi/kernels/sm80/query_walk.cuh"
#if USES_WGMMA
#include "xla_ffi/kernels/sm90/tangents/products.cuh"
#else
#include "xla_ffi/kernels/sm80/tangents/mma_products.cuh"
#endif

namespace jax_fattn::portable {

// One head's vectors of the held side, or of the other.
template <Vector kVector, bool kOfHeld>
INLINE InRow<const char, kSizeOf<kVector>> Given(const TangentParams& p, int head) {
  const Tangents& t = p.tangents;
  const char* const of_queries[] = {p.query, t.query, p.dout, t.dout};
  const char* const of_keys[] = {p.key, t.key, p.value, t.value};
  return kOfHeld == kHoldsQueries ? OfQueries<kSizeOf<kVector>>(p, of_queries[kVector], head)
                                  : OfKeys<kSizeOf<kVector>>(p, of_keys[kVector], head);
}

template <Vector kVector>
INLINE Stored<kVector, false> Passing(uint32_t stage) {
  return Stored<kVector, false>(stage + kStartOf<kVector, false>);
}

template <Vector kVector>
INLINE Stored<kVector, true> Holding() {
  return Stored<kVector, true>(FixedAddress() + kStartOf<kVector, true>);
}

INLINE ScalarTile<kTile> PassingScalars(uint32_t stage, bool of_tangents) {
  return ScalarTile<kTile>(stage + kStartOf<kVectors, false> +
                           of_tangents * kTile * sizeof(QueryScalars));
}

// As QuerySteps, for a block that holds queries.
class KeySteps {
 public:
  INLINE KeySteps(const Params& p, const Place& at, Range seen)
      : p_(p), at_(at), runs_(RunsOf(seen)) {}

  INLINE int MemberOf(int) const { return 0; }
  INLINE int HeadOf(int) const { return at_.head; }
  INLINE int FirstOf(int index) const { return index * kTile; }
  INLINE Candidates All() const { return {runs_, kRunTiles}; }
  INLINE Verdict Judge(int i) const {
    return JudgeByCells(p_, at_.head, at_.first, FirstOf(i * kRunTiles));
  }

 private:
  const Params& p_;
  const Place& at_;
  const Range runs_;
};

class TangentWalk {
 public:
  INLINE explicit TangentWalk(const TangentParams& p)
      : p_(p), at_(Place::OfBlock(p)), seen_(UniformRange(SeenByBlock(p, row(), at_.first))) {}

  INLINE const Place& at() const { return at_; }
  INLINE int first_head() const { return kHoldsQueries ? at_.head : at_.head * p_.group.value; }
  INLINE int row() const { return p_.heads.Quotient(first_head()); }

  // `prepare` runs while the first tiles are on their way. `visit(chunks, prefetch)` gets those
  // that the team may see, and calls the second once its first products are under way.
  template <typename Prepare, typename Visit>
  INLINE void Run(Scorer& scorer, const Prepare& prepare, const Visit& visit) const {
    constexpr bool kPrefetches = kTiling.stages > 1;
    // Of two warpgroups one multiplies first, so that each one's arithmetic runs beside products.
    constexpr bool kTakesTurns = kContents.uses_wgmma && kTiling.warps == 8;
    constexpr int kTurnBarrier = 1;
    const bool is_second = kTakesTurns && Warp() >= 4;
    const auto steps = Steps();
    const auto judge = [&](int i) { return steps.Judge(i); };
    Walk<decltype(judge)> walk(steps.All(), judge);
    const auto heads = Given<kHead, false>(p_, first_head()).AsUniform();
    const auto values = Given<kValue, false>(p_, first_head()).AsUniform();
    const auto load = [&](Step step, uint32_t stage) {
      if (step.index < 0) return;
      const int member = steps.MemberOf(step.index), first = steps.FirstOf(step.index);
      CopyPassing<kHead, kTHead>(heads.OfLaterHead(member), first, stage);
      CopyPassing<kValue, kTValue>(values.OfLaterHead(member), first, stage);
      CopyBeside(step, steps.HeadOf(step.index), first, stage);
    };
    const auto await = [] { CpAsyncCommit(), CpAsyncWait(), PublishCopies(), SyncBlock(); };

    constexpr uint32_t kBothStages = 2 * kMemory.fixed + kPrefetches * kMemory.stage;
    uint32_t stage = FixedAddress() + kMemory.fixed;
    Step step = walk.Next();
    CopyHeld<kHead>(), CopyHeld<kTHead>(), CopyHeld<kValue>(), CopyHeld<kTValue>(),
        load(step, stage);
    scorer.SetTokens(row(), at_.first), scorer.SetHead(first_head()), prepare();
    const int first_of_team = at_.first + Warp() * kWarpTokens / kTeamTokens * kTeamTokens;
    const Range wanted = UniformRange(SeenByBlock(p_, row(), first_of_team, kTeamTokens));
    await();
#pragma unroll 1
    while (step.index >= 0) {
      const Step next = walk.Next();
      const uint32_t next_stage = 2 * FixedAddress() + kBothStages - stage;
      if (steps.HeadOf(step.index) != scorer.head()) scorer.SetHead(steps.HeadOf(step.index));
      if (is_second && kPrefetches) load(next, next_stage);
      if (is_second) BarSync(kTurnBarrier, kThreads);
#pragma unroll 1
      for (int number = 0; number < kChunks; number += kChunksAtOnce) {
        const auto prefetch = [&] {
          if (number > 0 || is_second) return;
          if (kTakesTurns) BarSync(kTurnBarrier, kThreads);  // The second is there by now.
          if (kPrefetches) load(next, next_stage);
        };
        const int first = steps.FirstOf(step.index) + number * kChunkTokens;
        if (!Uniform(step.Has(Step::kSome)) || first >= wanted.end ||
            first + kChunksAtOnce * kChunkTokens <= wanted.begin) {
          prefetch();
          continue;
        }
        Chunk chunks[kChunksAtOnce];
#pragma unroll
        for (int i = 0; i < kChunksAtOnce; ++i)
          chunks[i] = scorer.ChunkAt(first + i * kChunkTokens, step, stage, number + i);
        visit(chunks, prefetch);
      }
      if (next.index < 0) break;
      if (!kPrefetches) SyncBlock(), load(next, stage);
      await(), step = next, stage = next_stage;
    }
  }

 private:
  INLINE auto Steps() const {
    if constexpr (kHoldsQueries) {
      return KeySteps(p_, at_, seen_);
    } else {
      return QuerySteps(p_, at_, seen_);
    }
  }

  template <Vector kVector>
  INLINE void CopyHeld() const {
    if constexpr (kIsHeld<kVector>)
      Holding<kVector>().Copy(Given<kVector, true>(p_, first_head()), at_.first,
                              {0, HeldLength(p_)});
  }

  template <Vector kVector, Vector kItsTangent, typename From>
  INLINE void CopyPassing(From from, int first, uint32_t stage) const {
    Passing<kVector>(stage).Copy(from, first, seen_);
    from.first += Given<kItsTangent, false>(p_, 0).first - Given<kVector, false>(p_, 0).first;
    if constexpr (kPasses<kItsTangent>) Passing<kItsTangent>(stage).Copy(from, first, seen_);
  }

  INLINE void CopyBeside(Step step, int head, int first, uint32_t stage) const {
    const Corner corner = kHoldsQueries ? Corner{at_.first, first} : Corner{first, at_.first};
    CopyMatrices(p_, step, head, corner, stage);
    if (kMoving.bias) CopyBias<true>(p_.tangents.bias, head, corner, stage);
    if (kHoldsQueries) return;
    PassingScalars(stage, false).Copy(p_, head, first, seen_);
    PassingScalars(stage, true).Copy(p_.tangents.scalars + int64_t{head} * p_.q_len, first, seen_);
  }

  const TangentParams& p_;
  const Place at_;
  const Range seen_;
};

}  // namespace jax_fattn::portable
