// Which of a lane's 32 transposed logits are visible, as a bit for each.
//
// A lane has two keys, eight apart, and sixteen queries: two adjacent ones of every eight. Bit j
// stands for its j-th query and its first key, and bit 16 + j for the second key.
#ifndef XLA_FFI_KERNELS_SM90_BACKWARD_VISIBILITY_CUH_
#define XLA_FFI_KERNELS_SM90_BACKWARD_VISIBILITY_CUH_

#include "xla_ffi/kernels/sm90/backward/shared.cuh"

namespace jax_fattn::hopper {

// The two warpgroups' eight warps have sixteen keys each.
INLINE int FirstKeyOfWarp() { return threadIdx.x / 32 % 8 * 16; }
INLINE int KeyOfLane(int second) { return FirstKeyOfWarp() + Lane() / 4 + 8 * second; }
INLINE int QueryOfLane(int j) { return j / 2 * 8 + j % 2 + Lane() % 4 * 2; }

INLINE uint32_t QueriesBefore(int end) {
  const uint32_t reach = min(max(end - QueryOfLane(0), 0), kQueryTile);
  return (1u << (reach / 8 * 2 + min(reach % 8, 2u))) - 1;
}

INLINE uint32_t InsideEdges(const Edges& edges) {
  uint32_t visible = 0;
#pragma unroll
  for (int second = 0; second < 2; ++second) {
    const int key = KeyOfLane(second);
    const int end = key < edges.keys ? min(key - edges.lowest + 1, edges.queries) : 0;
    visible |= (QueriesBefore(end) & ~QueriesBefore(key - edges.highest)) << 16 * second;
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
    const int id = QueryOfLane(j) < edges.queries ? __ldg(query_ids + QueryOfLane(j)) : 0;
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
      if (!(visible >> (16 * second + j) & 1)) logits[j / 2 * 4 + 2 * second + j % 2] = hidden;
    }
  }
}

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_KERNELS_SM90_BACKWARD_VISIBILITY_CUH_
