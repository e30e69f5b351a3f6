// What orders the work of warps, and of kernels.
#pragma once

#include "xla_ffi/kernels/common/numbers.h"

namespace jax_fattn {

// A named barrier. It opens when `threads` have come, whether they wait or not.
INLINE void BarSync(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

INLINE void BarArrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// These two are for a kernel that is launched with Start::kEarly, and the one before it. No GPU
// before sm90 starts a kernel early.
#if __CUDA_ARCH__ >= 900
INLINE void GridDepLaunchDependents() { asm volatile("griddepcontrol.launch_dependents;"); }
INLINE void GridDepWait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
INLINE void GridDepLaunchDependents() {}
INLINE void GridDepWait() {}
#endif

}  // namespace jax_fattn
