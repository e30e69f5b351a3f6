// One warp finds where a job's cells begin and end, and how many steps they take.
#pragma once

#include "xla_ffi/kernels/attention/mask.cuh"
#include "xla_ffi/kernels/common/warp.cuh"
#include "xla_ffi/kernels/sm90/schedule/params.h"

namespace jax_fattn::hopper {

// The tokens of the steps that cover a word's cells. Steps lie side by side, so unless they are
// whole cells, one reaches over each edge of a run of cells.
INLINE int TokensOver(uint32_t cells, int shift, int step_tokens) {
  if (step_tokens == 2 << shift) return __popc((cells | cells >> 1) & 0x55555555) * step_tokens;
  const int overhang = (1 << shift) % step_tokens ? step_tokens / 2 - 8 : 0;
  return min((__popc(cells) << shift) + __popc((cells ^ cells << 1) & ~1) * overhang, 32 << shift);
}

INLINE void Survey(const Mask& mask, const Jobs& jobs, int index) {
  const Strip own = jobs.StripOf(index, Lane());
  const int head = Uniform(own.head), first = Uniform(own.number);
  const int last = __reduce_max_sync(~0u, own.number);
  int steps = 0, begin = 32 * mask.cells.width, end = 0;
  for (int member = 0; member < jobs.in_series; ++member) {
    const int matrix = mask.cells.IndexOf(head + member);
    int tokens = 0;
    for (int word = Lane(); word < mask.cells.width; word += 32) {
      uint32_t cells = 0;
      for (int strip = first; strip <= last; ++strip)
        cells |= WordOf(mask.cells.Line(matrix, strip), word).some;
      if (!cells) continue;
      tokens += TokensOver(cells, mask.cell_shift, jobs.step_tokens);
      begin = min(begin, 32 * word + __ffs(cells) - 1);
      end = max(end, 32 * word + 32 - __clz(cells));
    }
    steps +=
        CeilDiv<uint32_t>(__reduce_add_sync(~0u, tokens), jobs.step_tokens) * jobs.at_each_step;
  }
  end = __reduce_max_sync(~0u, end), begin = min(__reduce_min_sync(~0u, begin), end);
  if (Lane() == 0) jobs.surveyed[index] = {index, uint16_t(begin), uint16_t(end), steps, -1};
}

}  // namespace jax_fattn::hopper
