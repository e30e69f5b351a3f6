// Decodes the targets of our own kernels. No export holds them, so they may change in any release.
#pragma once

#include "xla_ffi/handlers/frame.h"
#include "xla_ffi/launch/problem.h"

namespace jax_fattn {

// The operands are query, key, value and those that an attribute names. Another names the results.
Problem DecodeProblem(const Frame& frame);

}  // namespace jax_fattn
