// The band of keys that causality and a window leave to each query. For the host and the device.
#pragma once

#include "xla_ffi/kernels/common/numbers.h"

namespace jax_fattn {

// A side that hides nothing. No sum of it and a few lengths overflows.
inline constexpr int64_t kOpen = int64_t{1} << 40;
inline constexpr int kFar = 1 << 29;  // This stands for kOpen in 32 bits.

template <typename Int>
struct RangeIn {
  Int begin, end;
};
using Range = RangeIn<int32_t>;

// The bounds on a visible key's index less its query's. They know nothing of lengths.
template <typename Int>
struct EdgesIn {
  Int lowest, highest;

  // These edges count from another query and key, such as a tile's first.
  EdgesIn From(Int query, Int key) const { return {lowest + query - key, highest + query - key}; }

  RangeIn<Int> KeysOf(Int query) const { return {query + lowest, query + highest + 1}; }
  RangeIn<Int> QueriesOf(Int key) const { return {key - highest, key - lowest + 1}; }

  // Whether the band hides some, or all, of the pairs of so many queries and keys.
  bool HideSome(Int queries, Int keys) const { return lowest + queries > 1 || highest < keys - 1; }
  bool HideAll(Int queries, Int keys) const { return lowest >= keys || highest + queries <= 0; }
};
using Edges = EdgesIn<int32_t>;

// A tile's edges, and how many of its queries and keys exist.
struct alignas(16) TileBounds {
  Edges edges;
  int32_t queries, keys;
};

// A negative side misses the diagonal.
struct Band {
  int64_t left, right;

  // `diagonal` is the index of the key at the first query's position.
  template <typename Int>
  EdgesIn<Int> EdgesAround(Int diagonal) const {
    constexpr int64_t kMost = sizeof(Int) == 4 ? kFar : kOpen;
    return {diagonal - Int(Clamp(left, -kMost, kMost)),
            diagonal + Int(Clamp(right, -kMost, kMost))};
  }
};

}  // namespace jax_fattn
