// Which of a lane's 32 transposed logits are visible, as a bit for each.
//
// A lane has two keys, eight apart, and sixteen queries: two adjacent ones of every eight. Bit j
// stands for its j-th query and its first key, and bit 16 + j for the second key.
#ifndef XLA_FFI_KERNELS_SM90_BACKWARD_VISIBILITY_CUH_
#define XLA_FFI_KERNELS_SM90_BACKWARD_VISIBILITY_CUH_

#include "xla_ffi/kernels/common/accumulator.cuh"
#include "xla_ffi/kernels/sm90/backward/shared.cuh"

namespace jax_fattn::hopper {

// The two warpgroups' eight warps have sixteen keys each.
INLINE int FirstKeyOfWarp() { return threadIdx.x / 32 % 8 * 16; }
INLINE int KeyOfLane(int second) { return FirstKeyOfWarp() + RowInWarp(second); }

INLINE uint32_t InsideEdges(const Edges& edges) {
  uint32_t visible = 0;
#pragma unroll
  for (int second = 0; second < 2; ++second) {
    const int key = KeyOfLane(second);
    const int end = key < edges.keys ? min(key - edges.lowest + 1, edges.queries) : 0;
    visible |= (ColumnsBefore<kQueryTile>(end) & ~ColumnsBefore<kQueryTile>(key - edges.highest))
               << 16 * second;
  }
  return visible;
}

// The ids start at the tiles' first tokens.
INLINE uint32_t WithEqualIds(const Edges& edges, const int32_t* key_ids, const int32_t* query_ids) {
  const int first = __ldg(key_ids + min(KeyOfLane(0), edges.keys - 1)),
            second = __ldg(key_ids + min(KeyOfLane(1), edges.keys - 1));
  uint32_t visible = 0;
#pragma unroll
  for (int j = 0; j < 16; ++j) {
    const int id = ColumnOfLane(j) < edges.queries ? __ldg(query_ids + ColumnOfLane(j)) : 0;
    if (id == first) visible |= 1u << j;
    if (id == second) visible |= 1u << 16 << j;
  }
  return visible;
}

INLINE void Hide(float (&logits)[32], uint32_t visible, float hidden) {
#pragma unroll
  for (int second = 0; second < 2; ++second) {
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      if (!(visible >> (16 * second + j) & 1)) logits[ElementOf(second, j)] = hidden;
    }
  }
}

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_KERNELS_SM90_BACKWARD_VISIBILITY_CUH_
