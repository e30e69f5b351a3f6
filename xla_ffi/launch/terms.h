// Which terms a call has, and the macros that tell a kernel.
#pragma once

#include <vector>

#include "xla_ffi/kernels/attention/score.h"
#include "xla_ffi/launch/macros.h"

namespace jax_fattn::hopper {

struct TermKinds {
  Type bias = Type::kNone;
  bool bias_has_lines = false;  // One for each query.
  bool has_kept_keys = false, has_slopes = false, has_dropout = false, has_scales = false;

  bool has_bias() const { return bias != Type::kNone; }

  Variant Into(Variant variant) const {
    variant.macros.insert(variant.macros.end(),
                          {ElementMacro(bias, "BIAS"), Macro("HAS_BIAS", has_bias()),
                           Macro("BIAS_HAS_LINES", bias_has_lines),
                           Macro("HAS_KEPT_KEYS", has_kept_keys), Macro("HAS_SLOPES", has_slopes),
                           Macro("HAS_DROPOUT", has_dropout), Macro("HAS_SCALES", has_scales)});
    return variant;
  }
};

// Whether neighbouring rows share a bias that would not stay in L2 from one row to the next.
inline bool GoesByRows(const Terms& terms, int64_t rows, int64_t heads) {
  constexpr int64_t kCachedBytes = 8 << 20;
  const Matrices<char>& bias = terms.bias;
  return bias.data && rows > 1 && bias.IndexOf(heads) == 0 && bias.IndexOf(heads - 1) > 0 &&
         heads * bias.lines * bias.width > kCachedBytes;
}

}  // namespace jax_fattn::hopper
