// Both directions must round a capped logit alike.
#pragma once

#include <algorithm>
#include <cfloat>

namespace jax_fattn::hopper {

// What multiplies a dot product inside the tanh.
inline float InnerScale(double scale, double soft_cap) {
  return soft_cap > 0 ? std::min<double>(scale / soft_cap, FLT_MAX) : 0;
}

}  // namespace jax_fattn::hopper
