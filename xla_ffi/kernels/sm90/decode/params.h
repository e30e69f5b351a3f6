// What the host and Hopper's decoding kernel agree on.
#pragma once

#include "xla_ffi/kernels/decoding/params.h"
#include "xla_ffi/kernels/sm90/tensor_map.h"

namespace jax_fattn::hopper::decode {

using namespace decoding;

// The TMA copies keys in pieces of so many, where those lie side by side.
inline constexpr int kPieceKeys = 16;

// A warpgroup attends one unit at a time.
struct Tiling {
  int warpgroups;
  int keys;  // So many are in a tile.
  int query_stages, key_stages, value_stages;
  int stored_stages;  // These are for tiles of FP8 that are yet to be widened.

  // A lone warpgroup leaves the tensor cores idle during its softmax, so it gets a neighbour.
  constexpr int blocks_per_multiprocessor() const { return warpgroups == 1 ? 2 : 1; }
  constexpr int threads() const { return 128 * (warpgroups + 1 + (stored_stages > 0)); }
  constexpr int shared_bytes() const { return (warpgroups == 1 ? 113 : 227) << 10; }
  // Two warpgroups halve a value that is too wide for one's registers.
  constexpr int item_vectors(int value_size) const {
    return kUnitVectors * (value_size > 256 ? 1 : warpgroups);
  }
};

struct MainParams {
  TensorMap key, value;
  Params p;
  bool has_maps;  // No page ends inside a piece that starts at a multiple of its size.
};

}  // namespace jax_fattn::hopper::decode
