// The band, as a bit for each of a lane's columns in a wgmma's result.
#pragma once

#include "xla_ffi/kernels/attention/band.h"
#include "xla_ffi/kernels/common/accumulator.cuh"

namespace jax_fattn {

// Of `count` columns, a row sees those in `seen`.
template <int kWidth = 128>
INLINE uint32_t VisibleColumns(Range seen, int count) {
  return ColumnsBefore<kWidth>(min(seen.end, count)) & ~ColumnsBefore<kWidth>(seen.begin);
}

}  // namespace jax_fattn
