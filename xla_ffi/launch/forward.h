// Our own forward for sm90, on the current device. Failures throw std::runtime_error.
#pragma once

#include "xla_ffi/launch/forward_call.h"
#include "xla_ffi/launch/macros.h"
#include "xla_ffi/runtime/workspace.h"

namespace jax_fattn::hopper::forward {

inline Variant MainVariant(const Configuration& c, const Tiling& tiling) {
  // Heads are multiplied 16 features at a time, and the TMA fills the rest with zeros.
  const auto padded = [](int64_t size) { return CeilDiv<int64_t>(size, 16) * 16; };
  return c.terms.Into(
      {"xla_ffi/kernels/sm90/forward/kernels.cu",
       "sm_90a",
       {ElementMacro(c.type), Macro("HEAD_SIZE", padded(c.head_size)),
        Macro("VALUE_SIZE", padded(c.value_size)), Macro("HAS_CAP", c.has_cap),
        Macro("HAS_IDS", c.has_ids), Macro("HAS_MASK", c.has_mask), Macro("FINDS_MAX", c.finds_max),
        Macro("KEEPS_REMAINDERS", c.keeps_remainders), Macro("WARPGROUPS", tiling.warpgroups),
        Macro("KEY_TILE", tiling.keys), Macro("QUERY_STAGES", tiling.query_stages),
        Macro("KEY_STAGES", tiling.key_stages), Macro("VALUE_STAGES", tiling.value_stages),
        Macro("HOLDS_QUERY", tiling.holds_query)},
       {"hopper_forward_main"}});
}

inline Variant PrepareVariant() {
  return {"xla_ffi/kernels/sm90/forward/prepare.cu",
          "sm_90a",
          {},
          {"hopper_forward_spans", "hopper_forward_order", "hopper_forward_merge"}};
}

inline std::vector<Variant> VariantsOf(const Configuration& c) {
  std::vector<Variant> variants = {PrepareVariant()};
  for (const Way& way : c.ways) variants.push_back(MainVariant(c, way.tiling));
  if (c.has_mask) variants.push_back(JobsVariant());
  return variants;
}

// Writes all of the results, also for queries that see no key.
void Run(const Call& call, Stream stream, const Workspace& workspace);

int64_t CallsRun();  // In this process.

}  // namespace jax_fattn::hopper::forward
