// Our own forward for sm90, on the current device. Failures throw std::runtime_error.
#ifndef XLA_FFI_HOPPER_FORWARD_H_
#define XLA_FFI_HOPPER_FORWARD_H_

#include "xla_ffi/hopper/forward_call.h"
#include "xla_ffi/runtime/compiler.h"
#include "xla_ffi/runtime/workspace.h"

namespace jax_fattn::hopper::forward {

inline Variant MainVariant(const Configuration& c, const Tiling& tiling) {
  const auto macro = [](std::string name, int64_t value) {
    return name + "=" + std::to_string(value);
  };
  // Heads are multiplied 16 features at a time, and the TMA fills the rest with zeros.
  const auto padded = [](int64_t size) { return CeilDiv<int64_t>(size, 16) * 16; };
  return {"xla_ffi/kernels/sm90/forward/kernels.cu",
          "sm_90a",
          {c.type == Type::kF16 ? "ELEMENT=Float16" : "ELEMENT=BFloat16",
           macro("HEAD_SIZE", padded(c.head_size)), macro("VALUE_SIZE", padded(c.value_size)),
           macro("HAS_CAP", c.has_cap), macro("HAS_IDS", c.has_ids), macro("HAS_MASK", c.has_mask),
           macro("FINDS_MAX", c.finds_max), macro("WARPGROUPS", tiling.warpgroups),
           macro("KEY_TILE", tiling.keys), macro("QUERY_SLOTS", tiling.query_slots),
           macro("KEY_SLOTS", tiling.key_slots), macro("VALUE_SLOTS", tiling.value_slots),
           macro("HOLDS_QUERY", tiling.holds_query)}};
}

inline Variant PrepareVariant() {
  return {"xla_ffi/kernels/sm90/forward/prepare.cu", "sm_90a", {}};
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

#endif  // XLA_FFI_HOPPER_FORWARD_H_
