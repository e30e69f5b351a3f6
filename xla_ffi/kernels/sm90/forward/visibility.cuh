// Which of a lane's logits in a partial tile are visible.
#ifndef XLA_FFI_KERNELS_SM90_FORWARD_VISIBILITY_CUH_
#define XLA_FFI_KERNELS_SM90_FORWARD_VISIBILITY_CUH_

#include "xla_ffi/kernels/common/accumulator.cuh"
#include "xla_ffi/kernels/sm90/forward/shared.cuh"

namespace jax_fattn::hopper::forward {

using Logits = float[kKeyTile / 2];
inline constexpr int kLaneKeys = kKeyTile / 4;

INLINE int QueryOfLane(int second) { return threadIdx.x / 32 % 4 * 16 + RowInWarp(second); }

class Visible {
  static constexpr int kWords = (kLaneKeys + 31) / 32;

 public:
  INLINE void SetInside(const Edges& edges) {
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int begin = QueryOfLane(second) + edges.lowest;
      const int end = min(QueryOfLane(second) + edges.highest + 1, edges.keys);
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        bits_[second][word] =
            ColumnsBefore<128>(end - 128 * word) & ~ColumnsBefore<128>(begin - 128 * word);
      }
    }
  }

  INLINE void KeepEqualIds(const int32_t* ids, const Tokens& tokens, int keys) {
    int own[2];
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int query = QueryOfLane(second);
      own[second] = query < tokens.queries ? __ldg(ids + tokens.first_query + query) : -1;
    }
    const int32_t* key_ids = ids + tokens.first_key + ColumnOfLane(0);
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      uint32_t equal[2] = {};
      // In small batches, since the products in flight have most of the registers.
#pragma unroll 4
      for (int j = 32 * word; j < min(32 * word + 32, kLaneKeys); ++j) {
        const int id = ColumnOfLane(j) < keys ? __ldg(key_ids + j / 2 * 8 + j % 2) : -1;
        equal[0] |= uint32_t{id == own[0]} << j % 32, equal[1] |= uint32_t{id == own[1]} << j % 32;
      }
      bits_[0][word] &= own[0] < 0 ? 0 : equal[0], bits_[1][word] &= own[1] < 0 ? 0 : equal[1];
    }
  }

  INLINE void HideOthers(Logits& logits) const {
#pragma unroll
    for (int second = 0; second < 2; ++second) {
#pragma unroll
      for (int j = 0; j < kLaneKeys; ++j) {
        if (!(bits_[second][j / 32] >> j % 32 & 1)) logits[ElementOf(second, j)] = -Infinity();
      }
    }
  }

 private:
  uint32_t bits_[2][kWords];
};

}  // namespace jax_fattn::hopper::forward

#endif  // XLA_FFI_KERNELS_SM90_FORWARD_VISIBILITY_CUH_
