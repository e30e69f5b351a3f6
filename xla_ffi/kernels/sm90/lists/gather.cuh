// Copies vectors from anywhere into a tile, and says which of a lane's columns are visible.
#pragma once

#include "xla_ffi/kernels/attention/score.cuh"
#include "xla_ffi/kernels/attention/softmax.cuh"
#include "xla_ffi/kernels/sm90/lists/params.h"
#include "xla_ffi/kernels/sm90/tile.cuh"

namespace jax_fattn::hopper::lists {

inline constexpr int kHeadSize = HEAD_SIZE, kValueSize = VALUE_SIZE;

#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)

INLINE int FirstRowOfWarp() { return threadIdx.x / 32 % 4 * 16; }
INLINE int RowOfLane(int second) { return FirstRowOfWarp() + RowInWarp(second); }

// Eight neighbouring threads copy some panels of a row from a vector of kSize features. What does
// not exist is not read, and becomes zeros.
template <int kSize, int kFirstPanel, int kPanels, typename AnyTile>
INLINE void CopyRow(const AnyTile& tile, int row, const char* vector, bool exists) {
  const int word = threadIdx.x % 8;
  const uint32_t to = tile.WordAddress(row, word);
#pragma unroll
  for (int panel = kFirstPanel; panel < kFirstPanel + kPanels; ++panel) {
    const bool is_inside = (panel + 1) * kPanelWidth <= kSize || 8 * panel + word < kSize / 8;
    CpAsyncIf<16>(exists && is_inside, to + panel * AnyTile::kPanelBytes,
                  vector + 16 * word + panel * kRowBytes);
  }
}

template <int kSize, typename AnyTile>
INLINE void CopyWholeRow(const AnyTile& tile, int row, const char* all, uint32_t vector,
                         bool exists) {
  CopyRow<kSize, 0, CeilDiv(kSize, kPanelWidth)>(tile, row, all + uint64_t{vector} * (2 * kSize),
                                                 exists);
}

// Turns a bit for each key of kWords times 32 into one for each of the lane's columns.
template <int kWords>
INLINE uint32_t ColumnsOf(const uint32_t* keys) {
  uint32_t columns = 0;
#pragma unroll
  for (int i = 0; i < kWords; ++i)
    columns |= (keys[i] >> Lane() % 4 * 2 & 0x03030303) * 0x01041040 >> 24 << 8 * i;
  return columns;
}

INLINE Score ScoreOfPair(const Params& p, int pair) {
  return Score(p.score, TracedScale(p.score, p.kv_heads.Quotient(pair)));
}

template <int kCount>
INLINE void MakeLogits(const Score& score, float (&dots)[kCount]) {
#pragma unroll
  for (float& x : dots) x = score.Of(x, 0, 0, 0).value;
}

// Starts the dot products of the rows of two tiles.
template <int kSize, int kCount>
INLINE void StartDots(float (&dots)[kCount], const SmemDescriptor& rows,
                      const SmemDescriptor& columns) {
  WgmmaFence();
#pragma unroll
  for (int i = 0; i < CeilDiv(kSize, 16); ++i)
    Wgmma<Element, kByColumns>(dots, rows.Columns(i), columns.Columns(i), i > 0);
  WgmmaCommit();
}

template <typename AnyTile>
INLINE void PutFragments(const AnyTile& tile, const uint32_t (&fragments)[4][4], int first = 0) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    Stmatrix(tile.FragmentAddress(FirstRowOfWarp(), first + i), fragments[i]);
}

}  // namespace jax_fattn::hopper::lists
