// What the host and Hopper's own kernel for dbias agree on, beside what its portable twin gets.
#pragma once

#include "xla_ffi/kernels/sm80/params.h"
#include "xla_ffi/kernels/sm90/tensor_map.h"

namespace jax_fattn::hopper::dbias {

// A warpgroup has a strip of an item's queries, and its keys or half of them.
constexpr int HalvesOf(int key_tile) { return key_tile > 80 ? 2 : 1; }
constexpr int ThreadsOf(int query_tile, int key_tile) {
  return 2 * query_tile * HalvesOf(key_tile) + 128;
}

inline constexpr int kSharedBytes = 227 << 10;

struct MainParams {
  TensorMap query, key, dout, value, bias;
  portable::Params p;
  int32_t items;  // Each is what a block of the portable kernel does.
};

}  // namespace jax_fattn::hopper::dbias
