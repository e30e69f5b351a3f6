// What hides pairs of query and key, beside lengths, ids and the band. For the host and the device.
#pragma once

#include "xla_ffi/kernels/attention/mods.h"

namespace jax_fattn {

// A strip is this many tokens of the side that a kernel holds. The other side is cut into cells.
inline constexpr int kStripShift = 6, kStripTokens = 1 << kStripShift;
inline constexpr int kQueriesPerWord = 16;

// A matrix for each head of each row, of which an array keeps only those that differ.
template <typename T>
struct Matrices {
  // Neighbouring axes of [*batch, head] along which the matrices differ.
  struct Axis {
    Divisor heads_inside, length;
    uint32_t stride;
  };
  static constexpr int kMostAxes = 4;

  const T* data = nullptr;
  int32_t count, lines, width;
  int32_t axis_count;
  Axis axes[kMostAxes];

  // Heads are counted over all rows.
  int IndexOf(uint32_t head) const {
    int index = 0;
    NOT_UNROLLED
    for (int i = 0; i < axis_count; ++i)
      index += axes[i].length.Remainder(axes[i].heads_inside.Quotient(head)) * axes[i].stride;
    return index;
  }

  // The last line stands for all later ones, so a single line is shared.
  const T* Line(int index, int line) const {
    return data + (int64_t{index} * lines + (line < lines ? line : lines - 1)) * width;
  }
};

// A word has two sets of 32 cells of a strip: those that may have a visible pair, and those that
// have no hidden one.
struct alignas(8) CellWord {
  uint32_t some, full;
};

struct Mask {
  Matrices<CellWord> cells;  // [strip, word]. They count every option that hides anything.
  int32_t cell_shift;
  bool differs_within_group;

  // Only the cells that are neither empty nor full ask these, each of which may be absent.
  Matrices<uint16_t> bits;   // [query / 16, key], with a bit for each query. Keys are padded to 8.
  Matrices<int32_t> ranges;  // [query, {start, end} of each range]
  Matrices<uint8_t> blocks;  // [query / block_rows, key / block_columns]
  int32_t block_rows, block_columns;
  ModParams mod;
};

}  // namespace jax_fattn
