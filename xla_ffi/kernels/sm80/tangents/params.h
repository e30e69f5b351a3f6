// The argument of the kernels in kernels.cu.
#pragma once

#include "xla_ffi/kernels/sm80/params.h"

namespace jax_fattn::portable {

// Each is shaped like what it is the tangent of, and is null if it is zero.
struct Tangents {
  char *query = nullptr, *key = nullptr, *value = nullptr, *dout = nullptr;
  Matrices<char> bias = {};
  float* slopes = nullptr;
  QueryScalars* scalars = nullptr;  // The lse's and delta's.

  // [row, head, token]: the share that a sink takes, and that times the sink's tangent.
  float *sink_weights = nullptr, *weighted_sinks = nullptr;

  float* centres = nullptr;  // See rows.cuh. With these, it makes the remainders too.

  // The first pass makes these. The later ones write to the gradients of Params.
  char* out = nullptr;
  signed char* out_remainder = nullptr;
  float* lse = nullptr;
};

struct TangentParams : Params {
  Tangents tangents;
};

}  // namespace jax_fattn::portable
