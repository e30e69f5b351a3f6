// Which tokens of a row take part in attention. Compiled for the host and for the device.
#pragma once

#include "xla_ffi/kernels/attention/band.h"

namespace jax_fattn {

// Integers on the device, some for each row of the batch.
struct RowValues {
  const int32_t* data = nullptr;
  int64_t stride = 0;
};

struct Extent {
  int64_t start, length;
};

enum Side { kQuerySide = 0, kKeySide = 1 };

struct Sequences {
  int64_t tokens[2] = {0, 0};  // The tokens in a row, by Side.
  RowValues lengths[2];        // A dense row is one sequence. Absent lengths are full.
  RowValues spans;             // A ragged row: [per_row][Side]{start, length}, starts ascending.
  int64_t per_row = 1;
  int64_t left = kOpen, right = kOpen;
  RowValues window;  // {left, right} in their place. A side is open from kFar on.
  bool bottom_right = false;

  Band BandOf(int64_t row) const {
    if (!window.data) return {left, right};
    const int32_t* sides = window.data + row * window.stride;
    return {sides[0] < kFar ? sides[0] : kOpen, sides[1] < kFar ? sides[1] : kOpen};
  }

  // The edges in a sequence of so many queries and keys. `row` is its entry in the window.
  template <typename Int = int32_t>
  EdgesIn<Int> EdgesOf(int64_t row, int64_t queries, int64_t keys) const {
    return BandOf(row).EdgesAround<Int>(bottom_right ? keys - queries : 0);
  }

  // Always inside the row, whatever the data holds.
  Extent Get(int64_t row, int64_t index, int side) const {
    if (spans.data) {
      const int32_t* span = spans.data + row * spans.stride + index * 4 + side * 2;
      const int64_t start = Clamp(span[0], 0, tokens[side]);
      return {start, Clamp(span[1], 0, tokens[side] - start)};
    }
    const RowValues& given = lengths[side];
    return {0, given.data ? Clamp(given.data[row * given.stride], 0, tokens[side]) : tokens[side]};
  }

  // Gives the index of the only sequence that can hold a token.
  int64_t IndexAt(int64_t row, int64_t token, int side) const {
    int64_t index = 0;
    for (int64_t end = per_row; end - index > 1;) {
      const int64_t middle = (index + end) / 2;
      (Get(row, middle, side).start <= token ? index : end) = middle;
    }
    return index;
  }

  // Whether a query sees some key, or a key is seen by some query.
  bool IsLive(int64_t row, int64_t token, int side) const {
    const int64_t index = IndexAt(row, token, side);
    const Extent own = Get(row, index, side);
    const int64_t others = Get(row, index, 1 - side).length;
    const int64_t position = token - own.start;
    if (position < 0 || position >= own.length || others == 0) return false;
    const auto [begin, end] = side == kQuerySide
                                  ? EdgesOf<int64_t>(row, own.length, others).KeysOf(position)
                                  : EdgesOf<int64_t>(row, others, own.length).QueriesOf(position);
    return begin < others && end > 0 && begin < end;
  }

  // Whether a token lies past the length of a dense row that has both queries and keys.
  bool IsPadding(int64_t row, int64_t token, int side) const {
    const int64_t own = Get(row, 0, side).length;
    return token >= own && own > 0 && Get(row, 0, 1 - side).length > 0;
  }

  bool HidesNothing() const {
    return left == kOpen && right == kOpen && !window.data && !spans.data &&
           !lengths[kQuerySide].data && !lengths[kKeySide].data;
  }

  // False only where the shapes prove that every token is live.
  bool MayHaveDeadTokens(int side) const {
    if (spans.data || window.data || lengths[kQuerySide].data || lengths[kKeySide].data)
      return true;
    return !IsLive(0, 0, side) || !IsLive(0, tokens[side] - 1, side);
  }
};

}  // namespace jax_fattn
