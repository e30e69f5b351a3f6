// The stand-in's way to a user's functions.
#pragma once

#include "xla_ffi/kernels/attention/score.h"
#include "xla_ffi/runtime/config.h"

namespace jax_fattn {

struct HostPair {
  int row, head, query, key;
};

struct HostMods {
  float (*score)(const ScoreParams&, const HostPair&, float logit, float& derivative);
  bool (*is_shown)(const ModParams&, const HostPair&);
  void (*add_to_gradients)(const ScoreParams&, const HostPair&, float logit, float ds,
                           bool is_exact);
  float (*tangent)(const ScoreParams&, const HostPair&, float logit);  // It is that of the terms.
};

// It is null if the config has no function.
const HostMods* HostModsOf(const Config& config);

}  // namespace jax_fattn
