// The tiles of queries that see a job's keys under a mask, as the producer finds them.
#pragma once

#include "xla_ffi/kernels/common/warp.cuh"
#include "xla_ffi/kernels/sm90/backward/shared.cuh"

namespace jax_fattn::hopper::backward {

// A walk of the tiles from `begin` to `end`, for one head. Its keys are two strips, or only the
// first.
class Walk {
 public:
  INLINE Walk(const Mask& mask, int head, int strip, int begin, int end)
      : strip_(mask.cells.Line(mask.cells.IndexOf(head), strip)),
        to_second_(kKeyTile > kHalfTile && strip + 1 < mask.cells.lines ? mask.cells.width : 0),
        shift_(mask.cell_shift - kStripShift),
        begin_(begin),
        end_(end) {}

  // Every lane helps.
  INLINE int CountTiles() const {
    if (end_ <= begin_) return 0;
    const int first = begin_ >> shift_, last = (end_ - 1) >> shift_;
    int tiles = 0;
#pragma unroll 1
    for (int i = first / 32 + Lane(); i <= last / 32; i += 32) {
      const uint32_t cells = Either(i) & BitsBelow(last + 1 - 32 * i) & ~BitsBelow(first - 32 * i);
      tiles += __popc(cells) << shift_;
      if (i == last / 32 && cells >> last % 32) tiles -= ((last + 1) << shift_) - end_;
    }
    return __reduce_add_sync(~0u, tiles);
  }

  INLINE bool Holds(int tile) const { return tile >= begin_ && tile < end_; }

  // The nearest in a direction, if there is any. An ascent wraps around.
  INLINE int From(int tile, int direction) const {
    const auto word = [&](int i) { return Either(i); };
    if (direction < 0) return min(((LastCellUpTo(word, tile >> shift_) + 1) << shift_) - 1, tile);
    const int end = ((end_ - 1) >> shift_) + 1;
    tile = max(FirstCellFrom(word, tile >> shift_, end) << shift_, tile);
    return tile < end_ ? tile : FirstCellFrom(word, begin_ >> shift_, end) << shift_;
  }

  // A half that has a cell is never left out, so some half takes part in every step.
  INLINE Coverage CoverageOf(int tile, int half, Coverage by_edges) const {
    const auto [some, full] = CellOf(strip_ + half * to_second_, tile >> shift_);
    if (!some || (half && !to_second_)) return kNothing;
    if (by_edges == kAll) return full ? kAll : kOnlyByMask;
    return full ? kPartial : kPartialByMask;
  }

 private:
  INLINE uint32_t Either(int word) const {
    return WordOf(strip_, word).some | WordOf(strip_ + to_second_, word).some;
  }

  const CellWord* const strip_;
  const int to_second_, shift_, begin_, end_;
};

}  // namespace jax_fattn::hopper::backward
