// What changes single logits and weights: a bias, ALiBi and dropout. For the host and the device.
#pragma once

#include "xla_ffi/kernels/attention/mask.h"
#include "xla_ffi/kernels/attention/sequences.h"

namespace jax_fattn {

// A query is masked if its bias is below this for every key that it sees.
inline constexpr float kMaskingBias = -1e6f;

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

struct Terms {
  // [query, key], as bytes. Keys are padded to 8, here and in the next.
  Matrices<char> bias;
  Matrices<uint16_t> kept_keys;  // One line: all ones, or zero for a key whose bias becomes -inf.
  uint32_t first_head = 0;       // Of a launch, among those of the two above.

  RowValues scales;  // A float for each row, which multiplies the static scale.

  const float* slopes = nullptr;  // [row, head]
  bool counts_from_end = false;   // ALiBi's positions are aligned bottom right.

  const Seeds* seeds = nullptr;  // [row, head]
  uint32_t least_kept = 0;
  float kept_factor = 1;

  bool Keeps(uint32_t word, uint32_t other) const { return word * other >= least_kept; }

  // A query's index plus this is the index of the key at its position.
  int Shift(const Extent& queries, const Extent& keys) const {
    return keys.start - queries.start + (counts_from_end ? keys.length - queries.length : 0);
  }
};

// What the gradients need of each query.
struct alignas(16) QueryScalars {
  float lse;  // Infinite for a query with no keys.
  float delta;
  float log2_remainder;  // The lse's, times -log2(e).
  float dslope;          // Its share of ALiBi's gradient, if the portable kernels made these.
};

// The `index`-th head, if the first `rows` are one head of every row, and so on. That keeps a large
// bias which the rows share in L2.
inline uint32_t HeadByRows(uint32_t index, uint32_t rows, uint32_t heads) {
  return index % rows * heads + index / rows;
}

}  // namespace jax_fattn
