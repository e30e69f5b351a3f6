// The walk of a block that holds keys, over the queries of all their group's heads.
#pragma once

#include "xla_ffi/kernels/sm80/scalars.cuh"
#include "xla_ffi/kernels/sm80/scorer.cuh"

namespace jax_fattn::portable {

// The queries of one step, with their output's cotangents and their scalars.
struct QueryTile {
  INLINE explicit QueryTile(uint32_t stage) : vectors(stage), scalars(vectors.value.End()) {}

  Pair<false> vectors;
  ScalarTile<kTile> scalars;
};

// Numbers the steps. The heads take turns at each run of tiles. Under a causal mask all blocks have
// the last one, so from there they find each other's queries in L2.
class QuerySteps {
 public:
  INLINE QuerySteps(const Params& p, const Place& at, Range seen)
      : p_(p),
        at_(at),
        runs_(RunsOf(seen)),
        judges_group_(kHasMask && !p.mask.differs_within_group) {}

  INLINE int MemberOf(uint32_t index) const { return p_.group.Remainder(index / kRunTiles); }
  INLINE int HeadOf(int index) const { return at_.head * p_.group.value + MemberOf(index); }
  INLINE int FirstOf(uint32_t index) const {
    return ((runs_.end - 1 - p_.group.Quotient(index / kRunTiles)) * kRunTiles +
            index % kRunTiles) *
           kTile;
  }

  INLINE Candidates All() const {
    const int count = (runs_.end - runs_.begin) * (judges_group_ ? 1 : p_.group.value);
    return {ShareOf(p_, count, at_.split), run()};
  }
  INLINE Verdict Judge(int i) const {
    return JudgeByCells(p_, HeadOf(i * run()), at_.first, FirstOf(i * run()));
  }

 private:
  INLINE int run() const { return kRunTiles * (judges_group_ ? p_.group.value : 1); }

  const Params& p_;
  const Place& at_;
  const Range runs_;
  const bool judges_group_;
};

class QueryWalk {
 public:
  INLINE explicit QueryWalk(const Params& p)
      : p_(p), at_(Place::OfBlock(p)), seen_(UniformRange(SeenByBlock(p, row(), at_.first))) {}

  INLINE const Place& at() const { return at_; }
  INLINE int first_head() const { return at_.head * p_.group.value; }
  INLINE int row() const { return p_.heads.Quotient(first_head()); }

  // `prepare` and `start` are as for RunSteps. `visit(chunk, tile)` gets each chunk that the warp
  // may see, and `skip(number)` each other one. `finish(head, first)` gets each step's queries.
  template <bool kCopies, typename Prepare, typename Start, typename Visit, typename Skip,
            typename Finish>
  INLINE void Run(Scorer& scorer, const Prepare& prepare, const Start& start, const Visit& visit,
                  const Skip& skip, const Finish& finish) const {
    const QuerySteps steps(p_, at_, seen_);
    const auto queries = OfQueries<kHeadSize>(p_, p_.query, first_head()).AsUniform();
    const auto douts = OfQueries<kValueSize>(p_, p_.dout, first_head()).AsUniform();
    RunSteps<kCopies>(
        steps.All(), [&](int i) { return steps.Judge(i); },
        [&] { scorer.SetTokens(row(), at_.first), scorer.SetHead(first_head()), prepare(); }, start,
        [&](Step step, uint32_t stage) {
          const QueryTile tile(stage);
          const int member = steps.MemberOf(step.index), first = steps.FirstOf(step.index);
          tile.vectors.head.Copy(queries.OfLaterHead(member), first, seen_);
          tile.vectors.value.Copy(douts.OfLaterHead(member), first, seen_);
          tile.scalars.Copy(p_, steps.HeadOf(step.index), first, seen_);
          CopyMatrices(p_, step, steps.HeadOf(step.index), {first, at_.first}, stage);
        },
        [&](Step step, uint32_t stage) {
          if (steps.HeadOf(step.index) != scorer.head()) scorer.SetHead(steps.HeadOf(step.index));
#pragma unroll 1
          for (int number = 0; number < kChunks; ++number) {
            const int first = steps.FirstOf(step.index) + number * kChunkTokens;
            !step.Has(Step::kSome) || scorer.reach().Misses(first)
                ? skip(number)
                : visit(scorer.ChunkAt(first, step, stage, number), QueryTile(stage));
          }
        },
        [&](Step step) { finish(steps.HeadOf(step.index), steps.FirstOf(step.index)); });
  }

  // Stores a warp's gradients. `factor_of(slab, second)` multiplies those of a live key.
  template <int kSize, typename Sums, typename FactorOf>
  INLINE void Store(const Scorer& scorer, Sums& sums, char* all, const FactorOf& factor_of) const {
    const GradientsInRow<kSize> to(all, row() * p_.splits.value + at_.split, p_.kv_len, p_.kv_heads,
                                   at_.head - row() * p_.kv_heads);
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const int slab = i / 2, second = i % 2, token = scorer.Token(slab, second);
      sums.Store(slab, second, scorer.reach().IsLive(slab, second) ? factor_of(slab, second) : 0,
                 to.At(token), token < p_.kv_len);
    }
  }

 private:
  const Params& p_;
  const Place at_;
  const Range seen_;
};

}  // namespace jax_fattn::portable
