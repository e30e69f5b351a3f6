// Reads tiles of a bias and of a mask's bits from shared memory, for a warpgroup whose results have
// a row for each query.
#pragma once

#include "xla_ffi/kernels/attention/bias.cuh"
#include "xla_ffi/kernels/attention/dropout.cuh"
#include "xla_ffi/kernels/sm90/tile.cuh"

namespace jax_fattn {

INLINE int QueryOfLane(int second) { return threadIdx.x / 32 % 4 * 16 + RowInWarp(second); }

// A bias's tiles are in 16-bit words, as the TMA copies it. A bias of one line still fills the
// swizzle's eight.
template <int kStages, int kKeys>
using BiasTiles = Tiles<kStages, kBiasHasLines ? kStripTokens : 8, kKeys*(kIsWide<Bias> ? 2 : 1)>;

// Calls `visit(element, bias)` for the lane's first kCount elements. `kept_keys` is an address.
template <int kCount, typename BiasTile, typename Visit>
INLINE void ReadBias(const BiasTile& tile, uint32_t kept_keys, const Visit& visit) {
  const int first_query = threadIdx.x / 32 % 4 * 16;
  uint32_t kept[4] = {}, words[4];
#pragma unroll
  for (int step = 0; step < kCount / 8; ++step) {
    if (kHasKeptKeys && step % 2 == 0) Ldmatrix(kept_keys + step * 32 + Lane() / 8 * 16, kept);
    if (kBytesOf<Bias> == 2) {
      Ldmatrix(kBiasHasLines ? tile.FragmentAddress(first_query, step)
                             : tile.RowAddress(0, step / 4) + step % 4 * 32 + Lane() / 16 * 16,
               words);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t own_kept = kept[step % 2 * 2 + i / 2];
      float2 bias = {};
      if constexpr (kIsWide<Bias>) {
        const int row = kBiasHasLines ? QueryOfLane(0) : 0, word = 4 * step + i / 2 * 2;
        const uint32_t first = tile.WordAddress(row, Lane() % 4 / 2) + Lane() % 2 * 8;
        uint32_t two[2];
        LoadWord((first ^ word % 8 * 16) + word / 8 * BiasTile::kPanelBytes +
                     kBiasHasLines * (i % 2) * 8 * kRowBytes,
                 two);
        bias = WidePair(two[0], two[1], own_kept);
      } else if constexpr (kHasBias) {
        bias = Unpack<Bias>(WithKeptKeys(words[i], own_kept));
      }
      visit(8 * step + 2 * i, bias.x), visit(8 * step + 2 * i + 1, bias.y);
    }
  }
}

// Makes logits of dot products. `distance` is ALiBi's for the lane's first query and key, and
// `pair(second, j)` gives a score_mod its pairs.
template <typename BiasTile, int kCount, typename... PairOf>
INLINE void MakeLogits(float (&dots)[kCount], const Score& score, const BiasTile& tile,
                       uint32_t kept_keys, float slope, float distance, const PairOf&... pair) {
  ReadBias<kCount>(tile, kept_keys, [&](int i, float bias) {
    const int nearer = i / 4 * 8 + i % 2 - i / 2 % 2 * 8;
    dots[i] =
        score.Of(dots[i], bias, slope, distance - nearer, pair(i / 2 % 2, i / 4 * 2 + i % 2)...)
            .value;
  });
}

// The words of a lane's two queries, and its share of those of a tile's keys.
template <int kKeys>
struct DropoutWords {
  uint32_t of_queries[2], of_keys[CeilDiv(kKeys, 32)];

  // The tile's first query and key.
  INLINE void Find(Seeds seeds, int query, int key) {
#pragma unroll
    for (int second = 0; second < 2; ++second)
      of_queries[second] = DropoutWord(seeds, kQuerySide, query + QueryOfLane(second));
#pragma unroll
    for (int i = 0; i < CeilDiv(kKeys, 32); ++i)
      of_keys[i] = DropoutWord(seeds, kKeySide, key + 32 * i + Lane());
  }

  INLINE uint32_t OfColumn(int j) const {
    return __shfl_sync(~0u, of_keys[j / 8], ColumnOfLane(j % 8));
  }
};

// A bit for each of the lane's columns, in each of its rows. `line` is the address of the words
// that the warp's sixteen queries share. Every row of a fragment reads the same eight keys, so a
// lane gets the words of its two columns, in which its rows are eight bits apart.
template <int kKeys>
INLINE void ReadMaskBits(uint32_t line, uint32_t (&bits)[2]) {
  // This has, for each 32 keys, a byte of the first row and one of the second.
  uint32_t bytes[4] = {};
#pragma unroll
  for (int i = 0; i < CeilDiv(kKeys, 32); ++i) {
    uint32_t words[4], spread = 0;
    Ldmatrix(line + Lane() / 8 * 16 + 64 * i, words);
#pragma unroll
    for (int j = 0; j < 4; ++j)
      spread |= __funnelshift_r(words[j], words[j], RowInWarp(0) - 2 * j) & 0x01010101 << 2 * j;
    bytes[i] = spread | spread >> 15;
  }
  const uint32_t low = __byte_perm(bytes[0], bytes[1], 0x5140),
                 high = __byte_perm(bytes[2], bytes[3], 0x5140);
  bits[0] = __byte_perm(low, high, 0x5410), bits[1] = __byte_perm(low, high, 0x7632);
}

}  // namespace jax_fattn
