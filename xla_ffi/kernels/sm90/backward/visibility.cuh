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

// `address` is that of a step's bits. Each quarter of the fragment has eight keys, and its rows
// take turns between two lines. So a lane gets 32 queries of one key in each word.
INLINE uint32_t WithSetBits(uint32_t address, bool has_lines) {
  const int line = has_lines ? Lane() / 16 * 2 + Lane() % 2 : 0,
            key = FirstKeyOfWarp() + Lane() / 8 % 2 * 8;
  uint32_t words[4];
  LoadTransposed(address + line * sizeof(MaskedStep::bits[0]) + 2 * key, words);
  // The product gathers two bits of each byte in the highest one.
#pragma unroll
  for (uint32_t& word : words) word = (word >> ColumnOfLane(0) & 0x03030303) * 0x01041040;
  return __byte_perm(__byte_perm(words[0], words[2], 0x73), __byte_perm(words[1], words[3], 0x73),
                     0x5410);
}

// Each lane asks about two queries and all the warp's keys, and interleaves their bits.
INLINE uint32_t WithAllowedKeys(const Mask& mask, MaskPlace at) {
  at.query += 2 * Lane(), at.key += FirstKeyOfWarp();
  uint32_t own = 0, visible = 0;
#pragma unroll 1
  for (int odd = 0; odd < 2; ++odd, ++at.query) {
    const auto before = [](int keys) { return BitsBelow(2 * min(max(keys, 0), 16)); };
    own |= AllowedKeys<16>(mask, at, before) & 0x55555555 << odd;
  }
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const uint32_t pair = __shfl_sync(~0u, own, 4 * j + Lane() % 4);
    visible |= (pair >> 2 * RowInWarp(0) & 0x00030003) << 2 * j;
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
