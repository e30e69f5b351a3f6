// Adds floats atomically, to a sum that does not depend on their order.
#pragma once

#include "xla_ffi/kernels/common/numbers.h"

namespace jax_fattn {

// A sum has so many integers of 64 bits, whose units rise by 2^32 from half of the least float32.
// One more says whether any addend was not finite.
inline constexpr int kExactBins = 10;

// Adds the float with these bits to one of the sums.
INLINE void AddExactly(uint32_t* sums, int place, uint32_t bits) {
  using Bin = unsigned long long;
  Bin* const bins = reinterpret_cast<Bin*>(sums) + int64_t{place} * (kExactBins + 1);
  const int exponent = bits >> 23 & 255;
  int64_t addend =
      exponent ? int64_t{(bits & 0x7fffff) | 1 << 23} << exponent % 32 : 2 * (bits & 0x7fffff);
  addend = bits >> 31 ? -addend : addend;
  if (exponent == 255) atomicOr(bins + kExactBins, Bin{1}), addend = 0;
  // How often an integer wraps depends on its total alone, so the carries do too.
  NOT_UNROLLED
  for (int bin = exponent / 32; addend != 0 && bin < kExactBins; bin += 2) {
    const Bin before = atomicAdd(bins + bin, Bin(addend)), after = before + addend;
    const bool wraps = int64_t((before ^ after) & (addend ^ after)) < 0;
    addend = !wraps ? 0 : addend < 0 ? -1 : 1;
  }
}

}  // namespace jax_fattn
