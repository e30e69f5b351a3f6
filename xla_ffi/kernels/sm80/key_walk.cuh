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
  Range tiles = TilesOf(seen);
  if (kIsSplit) {
    const Range share = ShareOf(p, tiles.end - tiles.begin, at.split);
    tiles = {tiles.begin + share.begin, tiles.begin + share.end};
  }
  const auto keys = OfKeys<kHeadSize>(p, p.key, at.head).AsUniform();
  const auto values = OfKeys<kValueSize>(p, p.value, at.head).AsUniform();
  RunSteps(
      tiles, [&](int tile) { return JudgeByCells(p, at.head, at.first, tile * kTile, tile); },
      [&] { scorer.SetTokens(row, at.first), scorer.SetHead(at.head), prepare(); }, start,
      [&](int tile, uint32_t stage) {
        const Pair<false> to(stage);
        to.head.Copy(keys, tile * kTile, seen), to.value.Copy(values, tile * kTile, seen);
        CopyMatrices(p, at.head, {at.first, tile * kTile}, stage);
      },
      [&](Step step, uint32_t stage) {
#pragma unroll 1
        for (int number = 0; number < kChunks; ++number) {
          const int first = step.index * kTile + number * kChunkTokens;
          if (scorer.reach().Misses(first)) continue;
          visit(scorer.ChunkAt(first, step.coverage, stage, number), Pair<false>(stage));
        }
      });
}

}  // namespace jax_fattn::portable
