// What rounding takes from a forward's results, which a backward needs back. For the host and the
// device. docs/internals/gradients.md says why.
#pragma once

#include "xla_ffi/kernels/common/numbers.h"

namespace jax_fattn {

// Any of them may be null. They mean nothing for a query whose lse is -inf.
struct Remainders {
  // This is shaped like the output: the next eight bits of each entry, as a signed step of its
  // float32 bits.
  signed char* out = nullptr;
  // These are shaped like the lse. With the factor, the output is a mean by the weights as they
  // were rounded.
  float *factor = nullptr, *lse = nullptr;
};

// The sums of one query's weights, which are relative to exp(reference).
struct alignas(16) Totals {
  float reference;
  float exact, rounded;  // Both are zero if it sees no key.
};

// What the gradients need of each query.
struct alignas(16) QueryScalars {
  float lse;  // It is infinite for a query with no keys.
  float delta;
  float log2_remainder;  // The lse's, times -log2(e).
  float dslope;  // The query's share of ALiBi's gradient, if the portable dquery pass made these.
};

// Where one query's results go.
struct ResultPlace {
  int32_t vector, scalar;
  int32_t head;  // It is counted over all rows.
};

}  // namespace jax_fattn
