// What makes logits of dot products. For the host and the device; score.cuh has the arithmetic.
#pragma once

#include "xla_ffi/kernels/attention/mask.h"
#include "xla_ffi/kernels/attention/sequences.h"

namespace jax_fattn {

// A query is masked if its bias is below this for every key that it sees.
inline constexpr float kMaskingBias = -1e6f;

struct ScoreParams {
  static constexpr int kMostConstants = 8;

  float scale = 1;
  RowValues scales;  // Each row may have a float, which multiplies the static scale.
  float constants[kMostConstants] = {};  // The config has a macro for the index of each.

  // [query, key], as bytes. Keys are padded to 8, here and in the next.
  Matrices<char> bias;
  // It has one line: all ones, or zero for a key whose bias becomes -inf.
  Matrices<uint16_t> kept_keys;
  uint32_t first_head = 0;  // This is the first head of a launch, among those of the two above.

  const float* slopes = nullptr;  // [sequence, head]
  bool counts_from_end = false;   // ALiBi's positions are aligned bottom right.

  ModParams mod;
  Term mod_gradients[ModParams::kMostTerms];  // They are floats, or with HAS_EXACT_SUMS integers.

  // A query's index plus this is the index of the key at its position.
  int Shift(const Extent& queries, const Extent& keys) const {
    return keys.start - queries.start + (counts_from_end ? keys.length - queries.length : 0);
  }
};

// The `index`-th head, if the first `rows` are one head of every row, and so on. That keeps a large
// bias which the rows share in L2.
inline uint32_t HeadByRows(uint32_t index, uint32_t rows, uint32_t heads) {
  return index % rows * heads + index / rows;
}

}  // namespace jax_fattn
