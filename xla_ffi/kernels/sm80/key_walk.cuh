// The walk of a block that holds queries, over the keys that they see.
#pragma once

#include "xla_ffi/kernels/sm80/scorer.cuh"

namespace jax_fattn::portable {

// `prepare` and `start` are as for RunSteps. `visit` gets each chunk that the warp may see, and its
// tile.
template <typename Prepare, typename Start, typename Visit>
INLINE void WalkKeys(const Params& p, const Place& at, Scorer& scorer, const Prepare& prepare,
                     const Start& start, const Visit& visit) {
  const int row = p.heads.Quotient(at.head);
  const Range seen = UniformRange(SeenByBlock(p, row, at.first));
  Range runs = RunsOf(seen);
  if (kIsSplit) {
    const Range share = ShareOf(p, runs.end - runs.begin, at.split);
    runs = {runs.begin + share.begin, runs.begin + share.end};
  }
  const auto keys = OfKeys<kHeadSize>(p, p.key, at.head).AsUniform();
  const auto values = OfKeys<kValueSize>(p, p.value, at.head).AsUniform();
  RunSteps(
      {runs, kRunTiles},
      [&](int run) { return JudgeByCells(p, at.head, at.first, run * kRunTiles * kTile); },
      [&] { scorer.SetTokens(row, at.first), scorer.SetHead(at.head), prepare(); }, start,
      [&](Step step, uint32_t stage) {
        const Pair<false> to(stage);
        const int first = step.index * kTile;
        to.head.Copy(keys, first, seen), to.value.Copy(values, first, seen);
        CopyMatrices(p, step, at.head, {at.first, first}, stage);
      },
      [&](Step step, uint32_t stage) {
#pragma unroll 1
        for (int number = 0; number < kChunks; ++number) {
          const int first = step.index * kTile + number * kChunkTokens;
          if (scorer.reach().Misses(first)) continue;
          visit(scorer.ChunkAt(first, step, stage, number), Pair<false>(stage));
        }
      });
}

}  // namespace jax_fattn::portable
