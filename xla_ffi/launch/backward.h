// Our own backward for sm90, on the current device. Failures throw std::runtime_error.
#pragma once

#include <cstdint>
#include <vector>

#include "xla_ffi/launch/call.h"
#include "xla_ffi/launch/macros.h"
#include "xla_ffi/runtime/workspace.h"

namespace jax_fattn::hopper {

inline constexpr int kArchitecture = 90;

inline Variant BackwardVariant(const Configuration& c) {
  return c.terms.Into(
      {"xla_ffi/kernels/sm90/backward/kernels.cu",
       "sm_90a",
       {ElementMacro(c.type), Macro("HEAD_SIZE", c.head_size), Macro("VALUE_SIZE", c.value_size),
        Macro("HAS_MASK", c.has_mask), Macro("HAS_CAP", c.has_cap),
        Macro("IS_ORDERED", c.is_ordered), Macro("STORES_DBIAS", c.stores_dbias)},
       {"hopper_backward_before", "hopper_backward_main", "hopper_backward_after"}});
}

inline std::vector<Variant> VariantsOf(const Configuration& configuration) {
  if (configuration.has_mask) return {BackwardVariant(configuration), JobsVariant()};
  return {BackwardVariant(configuration)};
}

// Writes all of the gradients, with zeros for tokens that take no part. The call must be supported.
void RunBackward(const Call& call, Stream stream, const Workspace& workspace);

int64_t CallsRun();  // In this process.

}  // namespace jax_fattn::hopper
