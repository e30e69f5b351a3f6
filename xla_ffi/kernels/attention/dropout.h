// Which weights dropout keeps. For the host and the device.
#pragma once

#include "xla_ffi/kernels/attention/sequences.h"

namespace jax_fattn {

struct alignas(8) Seeds {
  uint32_t first, second;
};

// Dropout gives each query and each key of a head an odd word, and keeps a weight if the product of
// its two is large enough. So any tiling draws the same mask, at one multiplication for a weight.
inline uint32_t DropoutWord(Seeds seeds, Side side, uint32_t token) {
  uint32_t x = (2 * token + side + seeds.first) * 0x9e3779b1u;
  x = (x ^ x >> 15 ^ seeds.second) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return (x ^ x >> 16) | 1;
}

struct Dropout {
  const Seeds* seeds = nullptr;  // [row, head]
  uint32_t least_kept = 0;
  float kept_factor = 1;

  bool Keeps(uint32_t word, uint32_t other) const { return word * other >= least_kept; }
};

}  // namespace jax_fattn
