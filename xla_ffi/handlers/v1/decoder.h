// Decodes the targets of formats v1 and v2. Exported programs hold them, so what they mean never
// changes. docs/internals/formats.md lists their operands and attributes.
#pragma once

#include <optional>

#include "xla_ffi/cudnn/call.h"
#include "xla_ffi/handlers/frame.h"
#include "xla_ffi/launch/problem.h"

namespace jax_fattn::v1 {

cudnn::Call Decode(Target target, const Frame& frame);

// Gives the same call for the Hopper engine, if the program allows that and the engine takes it.
std::optional<Problem> ForHopper(const cudnn::Call& call, const Frame& frame);

}  // namespace jax_fattn::v1
