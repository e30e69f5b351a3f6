// How the Hopper forward and backward cut heads above 256. For the host and the device.
//
// The sums of so many features leave a block no registers for long tiles. So two partner blocks
// take each item, and each has a slice of the features. They add up their partial dot products.
#pragma once

#include "xla_ffi/kernels/sm90/tensor_map.h"

namespace jax_fattn::hopper {

inline constexpr int kWidestSlice = 256;

// Some neighbouring features of a slice.
struct FeatureRun {
  int first, count;
};

struct Slices {
  int head, value;  // These are the whole sizes, and multiples of 8.

  constexpr int count() const { return head > kWidestSlice || value > kWidestSlice ? 2 : 1; }

  // A slice is multiplied as so many features. The TMA fills it up with zeros.
  constexpr int WidthOf(int size) const { return CeilDiv(size, 16 * count()) * 16; }

  // A key's slice starts with the features of the value's slice where whole panels allow it, so
  // that one tile can serve as both. Half of the key's other features follow.
  constexpr int lead() const {
    const bool follows_value = count() > 1 && head > value && value % (2 * kPanelWidth) == 0;
    return follows_value ? value / 2 : WidthOf(head);
  }

  // These give the features of a slice from its `place`-th on.
  constexpr FeatureRun OfHead(int slice, int place) const {
    const int rest = WidthOf(head) - lead();
    if (place < lead()) return {slice * lead() + place, lead() - place};
    return {2 * lead() + slice * rest + place - lead(), WidthOf(head) - place};
  }
  constexpr FeatureRun OfValue(int slice, int place) const {
    return {slice * WidthOf(value) + place, WidthOf(value) - place};
  }
};

}  // namespace jax_fattn::hopper
