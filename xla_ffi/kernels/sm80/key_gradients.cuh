// A block makes dkey and dvalue for some keys, from the queries of all their group's heads.
#pragma once

#include "xla_ffi/kernels/sm80/ds.cuh"

namespace jax_fattn::portable {

class KeyGradients {
 public:
  INLINE explicit KeyGradients(const Params& p) : p_(p), at_(Place::OfBlock(p)), scorer_(p) {}

  INLINE void Run() {
    const int first_head = at_.head * p_.group.value, row = p_.heads.Quotient(first_head);
    const Pair<true> keys(FixedAddress());
    keys.CopyKeys(p_, first_head, at_.first, {0, p_.kv_len});
    const Range seen = SeenByBlock(p_, row, at_.first), tiles = TilesOf(seen);
    // The heads take turns at each tile.
    const auto head_of = [&](int index) { return first_head + p_.group.Remainder(index); };
    const auto first_of = [&](int index) {
      return (tiles.begin + p_.group.Quotient(index)) * kTile;
    };
    RunSteps(
        ShareOf(p_, (tiles.end - tiles.begin) * p_.group.value, at_.split),
        [&](int index) {
          return JudgeByCells(p_, head_of(index), at_.first, first_of(index), index);
        },
        [&] { scorer_.SetTokens(row, at_.first), scorer_.SetHead(first_head); },
        [&] { held_.Take(keys); },
        [&](int index, uint32_t stage) {
          const Pair<false> tile(stage);
          tile.CopyQueries(p_, head_of(index), first_of(index), seen);
          CopyScalars<kTile, kAsColumns>(p_, head_of(index), first_of(index), seen,
                                         tile.value.End());
          CopyMatrices(p_, head_of(index), {first_of(index), at_.first}, stage);
        },
        [&](Step step, uint32_t stage) {
          if (head_of(step.index) != scorer_.head()) scorer_.SetHead(head_of(step.index));
#pragma unroll 1
          for (int chunk = 0; chunk < kChunks; ++chunk)
            Add(first_of(step.index), step.coverage, stage, chunk);
        });
    const int split = row * p_.splits.value + at_.split, kv_head = at_.head - row * p_.kv_heads;
    const GradientsInRow<kHeadSize> dkey(p_.dkey, split, p_.kv_len, p_.kv_heads, kv_head);
    const GradientsInRow<kValueSize> dvalue(p_.dvalue, split, p_.kv_len, p_.kv_heads, kv_head);
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const int slab = i / 2, second = i % 2, token = scorer_.Token(slab, second);
      const bool is_live = scorer_.reach().IsLive(slab, second), exists = token < p_.kv_len;
      dkey_.Store(slab, second,
                  is_live ? headroom_[slab].Undo(second, scorer_.score().dot_scale()) : 0,
                  dkey.At(token), exists);
      dvalue_.Store(slab, second, is_live ? KeptFactor(p_.dropout) : 0, dvalue.At(token), exists);
    }
  }

 private:
  INLINE void Add(int first, Coverage coverage, uint32_t stage, int number) {
    const Pair<false> tile(stage);
    first += number * kChunkTokens;
    if (scorer_.reach().Misses(first)) return;
    const Chunk chunk = scorer_.ChunkAt(first, coverage, stage, number);
    QueryScalars scalars[kLaneColumns];
#pragma unroll
    for (int j = 0; j < kLaneColumns; ++j)
      scalars[j] = LoadScalars(tile.value.End(), number * kChunkTokens + ColumnOfLane(j));
    Differentiated own(p_, scorer_, chunk, held_, tile,
                       [&](int, int, int j) { return scalars[j]; });
    NarrowP P[kSlabs], dS[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      headroom_[slab].Fit(own.dS[slab], dkey_.of[slab]);
      Narrow(own.P[slab], P[slab]), Narrow(own.dS[slab], dS[slab]);
    }
    dvalue_.Add(P, tile.value, number), dkey_.Add(dS, tile.head, number);
  }

  const Params& p_;
  const Place at_;
  Scorer scorer_;
  HeldPair held_;
  Headroom headroom_[kSlabs];
  Sums<kHeadSize> dkey_;
  Sums<kValueSize> dvalue_;
};

}  // namespace jax_fattn::portable
