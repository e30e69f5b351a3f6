// The argument of the kernel in kernels.cu.
#pragma once

#include "xla_ffi/kernels/attention/mask.h"

namespace jax_fattn::mask_cells {

enum Kind : uint8_t { kEmpty, kPartial, kFull };

inline constexpr int kThreads = 128;

struct Params {
  ModParams mod;
  // These are [row, head, cell of queries, cell of keys], with all the rows and heads or else
  // copies of one.
  const uint8_t* known;  // By the mask_mod's bounds, but empty where another option hides it.
  uint8_t* found;
  uint16_t* bits;  // As a mask's, or null. Those of empty cells are left unwritten.
  int64_t cells;
  int32_t heads, counts[2], shifts[2], lengths[2];  // The arrays are by Side.
  bool has_rows, has_heads;
  int32_t cells_of_a_warp;
};

}  // namespace jax_fattn::mask_cells
