// Takes work from the queue.
#pragma once

#include "xla_ffi/kernels/common/queue.h"
#include "xla_ffi/kernels/common/warp.cuh"

namespace jax_fattn {

INLINE int TakeIndex(WorkQueue* queue, int dealt) {
  return dealt + Uniform(Lane() == 0 ? atomicAdd(&queue->next, 1) : 0);
}

}  // namespace jax_fattn
