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

// Distances are from the lane's first column of the item's first tile.
struct Alibi {
  Alibi() = default;
  INLINE Alibi(const Params& p, const Item& item, int unit) {
    const int64_t kv_head =
        int64_t{ReadAsWarp(item.sequence)} * p.kv_heads + ReadAsWarp(item.kv_head);
    const float* all = p.score.slopes + kv_head * p.group;
    const int first =
        p.score.counts_from_end ? ReadAsWarp(item.first_new) : -ReadAsWarp(item.first_key);
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int vector = ReadAsWarp(item.first_vector) + VectorOfLane(unit, second);
      slopes[second] = __ldg(all + p.by_group.Remainder(vector));
      distances[second] = first + p.by_group.Quotient(vector) - ColumnOfLane(0);
    }
  }

  float slopes[2];
  int distances[2];
};

// Each vector has its own, since a kernel may scale the queries that meet an FP8 cache.
struct Scores {
  INLINE Scores(const Params& p, const Item& item) {
    of[0] = of[1] =
        Score(p.score, kHasScales ? TracedScale(p.score, ReadAsWarp(item.sequence)) : 1);
  }

  INLINE void MakeLogits(float (&dots)[kKeyTile / 2], const Pairs& pairs, const Alibi& alibi,
                         int first_key) const {
#pragma unroll
    for (int i = 0; i < kKeyTile / 2; ++i) {
      const int second = i / 2 % 2, j = i / 4 * 2 + i % 2;
      if (kHasBias && second >= kLaneVectors) continue;
      float distance = float(alibi.distances[second] - first_key) - (i / 4 * 8 + i % 2);
      if (kIsMasked && kHasSlopes)
        distance = alibi.distances[second] + ColumnOfLane(0) - pairs.KeyOf(j);
      dots[i] =
          of[second].Of(dots[i], pairs.BiasOf(second, j), alibi.slopes[second], distance).value;
    }
  }

  Score of[2];
};

}  // namespace jax_fattn::decoding
