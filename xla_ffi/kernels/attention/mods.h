// The arrays of a user's score_mod or mask_mod. For the host and the device.
#pragma once

#include "xla_ffi/kernels/common/numbers.h"

namespace jax_fattn {

// Words for each head of each row: one, or one for each query, key, diagonal or entry of a table.
// Those of tokens and diagonals have room for tiles that hang over the ends of a row.
struct Term {
  uint32_t* data = nullptr;
  uint32_t row_stride, head_stride;  // Each is zero where the words are shared.

  uint32_t* Of(uint32_t row, uint32_t head) const {
    return data + uint64_t{row} * row_stride + uint64_t{head} * head_stride;
  }
};

struct ModParams {
  static constexpr int kMostTerms = 12;

  Term terms[kMostTerms];
  int32_t main_diagonal;  // Its place in a table of diagonals.
};

// A term is read by one of these. Its gradient is the logits' gradient times a weight, summed by
// it.
enum TermIndex { kByQuery, kByKey, kByHead, kByDiagonal, kByEntry };

struct TermRead {
  TermIndex kind;
  int term;
};

struct TermSum {
  TermIndex kind;
  int term;
  bool is_finite;  // Its weight is, even for a hidden pair.
};

// A head's sum is spread over so many slots, or all the GPU would queue for one address.
inline constexpr int kHeadSlots = 512, kExactHeadSlots = 64;

}  // namespace jax_fattn
