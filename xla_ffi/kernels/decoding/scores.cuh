// Goes from a tile's dot products to its logits, for a lane's two vectors.
#pragma once

#include "xla_ffi/kernels/decoding/pairs.cuh"

namespace jax_fattn::decoding {

// What multiplies an FP8 cache's keys, or its values.
INLINE float CacheFactor(const Params& p, const Item& item, int of_value) {
  if (!kWidens) return 1;
  const int32_t* own = p.factors.data + ReadAsWarp(item.sequence) * p.factors.stride;
  return __int_as_float(__ldg(own + 2 * ReadAsWarp(item.kv_head) * p.group + of_value));
}

// Where a lane's two vectors stand, for ALiBi and a score_mod. Distances are from the lane's first
// column of the item's first tile.
struct Positions {
  static constexpr bool kAreNeeded = kHasSlopes || kHasScoreMod;

  Positions() = default;
  INLINE Positions(const Params& p, const Item& item, int unit) {
    sequence = ReadAsWarp(item.sequence), first_key = ReadAsWarp(item.first_key);
    const int first = p.score.counts_from_end ? ReadAsWarp(item.first_new) : -first_key;
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int vector = ReadAsWarp(item.first_vector) + VectorOfLane(unit, second);
      heads[second] = ReadAsWarp(item.kv_head) * p.group + p.by_group.Remainder(vector);
      if (kHasSlopes)
        slopes[second] =
            __ldg(p.score.slopes + int64_t{sequence} * p.kv_heads * p.group + heads[second]);
      distances[second] = first + p.by_group.Quotient(vector) - ColumnOfLane(0);
      queries[second] = ReadAsWarp(item.first_query) + p.by_group.Quotient(vector);
    }
  }

  float slopes[2];
  int distances[2], heads[2], queries[2], sequence, first_key;
};

// Each vector has its own, since a kernel may scale the queries that meet an FP8 cache.
struct Scores {
  INLINE Scores(const Params& p, const Item& item) {
    of[0] = of[1] =
        Score(p.score, kHasScales ? TracedScale(p.score, ReadAsWarp(item.sequence)) : 1);
  }

  INLINE void MakeLogits(const Params& p, float (&dots)[kKeyTile / 2], const Pairs& pairs,
                         const Positions& own, int first_key) const {
#pragma unroll
    for (int i = 0; i < kKeyTile / 2; ++i) {
      const int second = i / 2 % 2, j = i / 4 * 2 + i % 2;
      if (kHasBias && !kHasScoreMod && second >= kLaneVectors) continue;
      float distance = float(own.distances[second] - first_key) - (i / 4 * 8 + i % 2);
      if (kIsMasked && kHasSlopes)
        distance = own.distances[second] + ColumnOfLane(0) - pairs.KeyOf(j);
      const int key = kIsMasked && kHasScoreMod ? pairs.KeyOf(j & ~1)
                                                : own.first_key + first_key + ColumnOfLane(0);
      const mod::Pair<> at{{p.score.mod, own.sequence, own.heads[second]},
                           own.queries[second],
                           key,
                           0,
                           kIsMasked ? j % 2 : j / 2 * 8 + j % 2};
      dots[i] =
          of[second].Of(dots[i], pairs.BiasOf(second, j), own.slopes[second], distance, at).value;
    }
  }

  Score of[2];
};

}  // namespace jax_fattn::decoding
