// Our own forward over a cache for sm90, on the current device. Failures throw std::runtime_error.
#ifndef XLA_FFI_HOPPER_SERVING_H_
#define XLA_FFI_HOPPER_SERVING_H_

#include <vector>

#include "xla_ffi/hopper/macros.h"
#include "xla_ffi/hopper/serving_call.h"
#include "xla_ffi/runtime/workspace.h"

namespace jax_fattn::hopper::serving {

inline Variant MainVariant(const Configuration& c) {
  const Tiling& tiling = c.tiling;
  return {"xla_ffi/kernels/sm90/serving/kernels.cu",
          "sm_90a",
          {ElementMacro(c.type), ElementMacro(c.stored, "STORED"), Macro("HEAD_SIZE", c.head_size),
           Macro("VALUE_SIZE", c.value_size), Macro("HAS_CAP", c.has_cap),
           Macro("HAS_SLOPES", c.has_slopes), Macro("SHARES_POOL", c.shares_pool),
           Macro("HAS_FEW_VECTORS", c.has_few_vectors), Macro("HAS_SCALES", c.has_scales),
           Macro("KEEPS_REMAINDERS", c.keeps_remainders), Macro("WARPGROUPS", tiling.warpgroups),
           Macro("KEY_TILE", tiling.keys), Macro("QUERY_SLOTS", tiling.query_slots),
           Macro("KEY_SLOTS", tiling.key_slots), Macro("VALUE_SLOTS", tiling.value_slots),
           Macro("STORED_SLOTS", tiling.stored_slots)},
          {"hopper_serving_main"}};
}

inline Variant AroundVariant() {
  return {"xla_ffi/kernels/sm90/serving/around.cu",
          "sm_90a",
          {},
          {"hopper_serving_plan", "hopper_serving_merge"}};
}

inline std::vector<Variant> VariantsOf(const Configuration& c) {
  return {AroundVariant(), MainVariant(c)};
}

// Writes all of the results, also for queries that are in no sequence.
void Run(const Call& call, Stream stream, const Workspace& workspace);

int64_t CallsRun();  // In this process.

}  // namespace jax_fattn::hopper::serving

#endif  // XLA_FFI_HOPPER_SERVING_H_
