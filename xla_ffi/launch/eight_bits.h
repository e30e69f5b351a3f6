// The host's part in making a Hopper forward's 8-bit operands.
#pragma once

#include "xla_ffi/kernels/sm90/forward/params.h"
#include "xla_ffi/launch/problem.h"
#include "xla_ffi/runtime/compiler.h"
#include "xla_ffi/runtime/device.h"

namespace jax_fattn::hopper::eight_bits {

Variant VariantOf(const Config& config);
void MakeOperands(const Problem& problem, Stream stream);
// Points a forward's maps at those operands. Its tiles have so many keys.
void MapOperands(const Problem& problem, uint32_t keys, forward::MainParams& main);

}  // namespace jax_fattn::hopper::eight_bits
