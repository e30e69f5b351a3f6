// What the launches of both decoding kernels share.
#pragma once

#include <functional>

#include "xla_ffi/kernels/decoding/params.h"
#include "xla_ffi/launch/families.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn::decoding {

// How a main kernel takes its work.
struct Grid {
  int workers, key_tile, item_vectors;
  Start start;  // That of each kernel after the first.
};

Variant SmallKernels(std::string architecture);

// Launches the small kernels around the main one.
void Run(const Problem& problem, const Grid& grid, const Module& small, const Workspace& workspace,
         const std::function<void(const Params&)>& launch_main);

}  // namespace jax_fattn::decoding
