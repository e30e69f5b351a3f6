// Reads a mask's cells, ranges and blocks.
#pragma once

#include "xla_ffi/kernels/attention/mask.h"

namespace jax_fattn {

INLINE uint32_t BitsBelow(int end) { return __funnelshift_lc(~0u, 0, max(end, 0)); }

INLINE CellWord WordOf(const CellWord* strip, int word) {
  const uint2 both = __ldg(reinterpret_cast<const uint2*>(strip) + word);
  return {both.x, both.y};
}

// The word comes with the cell in the lowest bit, and no other.
INLINE CellWord CellOf(const CellWord* strip, uint32_t cell) {
  const CellWord word = WordOf(strip, cell / 32);
  return {word.some >> cell % 32 & 1, word.full >> cell % 32 & 1};
}

// Finds the first of the cells that have a bit in `word(cell / 32)`. At least `end` if there is
// none.
template <typename Word>
INLINE int FirstCellFrom(const Word& word, uint32_t cell, uint32_t end) {
  for (; cell < end; cell = (cell | 31) + 1) {
    if (const uint32_t bits = word(cell / 32) >> cell % 32) return cell + __ffs(bits) - 1;
  }
  return end;
}

template <typename Word>
INLINE int LastCellUpTo(const Word& word, int cell) {
  for (; cell >= 0; cell = (cell & ~31) - 1) {
    if (const uint32_t bits = word(cell >> 5) << (~cell & 31)) return cell - __clz(bits);
  }
  return 0;
}

// A tile's first query and key in their row, and the indices of its head's matrices.
struct MaskPlace {
  int32_t query, key;
  int32_t ranges, blocks;
};

// Gives those of kKeys keys that a query's ranges and blocks allow. `before(n)` is the set of the
// first n.
template <int kKeys, typename Before>
INLINE uint32_t AllowedKeys(const Mask& mask, const MaskPlace& at, const Before& before) {
  const auto between = [&](int start, int end) {
    return before(end - at.key) & ~before(start - at.key);
  };
  uint32_t in_ranges = mask.ranges.data ? 0 : ~0u, in_blocks = mask.blocks.data ? 0 : ~0u;
  if (mask.ranges.data) {
    const int2* ranges = reinterpret_cast<const int2*>(mask.ranges.Line(at.ranges, at.query));
#pragma unroll 1
    for (int i = 0; i < mask.ranges.width / 2; ++i) {
      const int2 range = __ldg(ranges + i);
      in_ranges |= between(range.x, range.y);
    }
  }
  if (mask.blocks.data) {
    const uint8_t* blocks = mask.blocks.Line(at.blocks, uint32_t(at.query) / mask.block_rows);
    const int columns = mask.block_columns;
#pragma unroll 1
    for (int i = uint32_t(at.key) / columns; i * columns < at.key + kKeys; ++i) {
      const bool is_kept = __ldg(blocks + min(i, mask.blocks.width - 1));
      in_blocks |= is_kept ? between(i * columns, (i + 1) * columns) : 0;
    }
  }
  return in_ranges & in_blocks;
}

}  // namespace jax_fattn
