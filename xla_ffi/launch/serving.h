// Our own forward over a cache for sm90, on the current device. Failures throw std::runtime_error.
#pragma once

#include <vector>

#include "xla_ffi/launch/macros.h"
#include "xla_ffi/launch/serving_call.h"
#include "xla_ffi/runtime/workspace.h"

namespace jax_fattn::hopper::decode {

inline Variant MainVariant(const Configuration& c) {
  const Tiling& tiling = c.tiling;
  return {"xla_ffi/kernels/sm90/decode/kernels.cu",
          "sm_90a",
          {ElementMacro(c.type), ElementMacro(c.stored, "STORED"), Macro("HEAD_SIZE", c.head_size),
           Macro("VALUE_SIZE", c.value_size), Macro("HAS_CAP", c.has_cap),
           Macro("HAS_SLOPES", c.has_slopes), Macro("SHARES_POOL", c.shares_pool),
           Macro("HAS_FEW_VECTORS", c.has_few_vectors), Macro("HAS_SCALES", c.has_scales),
           Macro("KEEPS_REMAINDERS", c.keeps_remainders), Macro("WARPGROUPS", tiling.warpgroups),
           Macro("KEY_TILE", tiling.keys), Macro("QUERY_STAGES", tiling.query_stages),
           Macro("KEY_STAGES", tiling.key_stages), Macro("VALUE_STAGES", tiling.value_stages),
           Macro("STORED_STAGES", tiling.stored_stages)},
          {"hopper_decode_main"}};
}

inline Variant AroundVariant() {
  return {"xla_ffi/kernels/sm90/decode/around.cu",
          "sm_90a",
          {},
          {"hopper_decode_schedule", "hopper_decode_merge"}};
}

inline std::vector<Variant> VariantsOf(const Configuration& c) {
  return {AroundVariant(), MainVariant(c)};
}

// Writes all of the results, also for queries that are in no sequence.
void Run(const Call& call, Stream stream, const Workspace& workspace);

int64_t CallsRun();  // In this process.

}  // namespace jax_fattn::hopper::decode
