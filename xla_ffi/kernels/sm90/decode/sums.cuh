// A warpgroup's sums of weighted values: its features of a unit's output, from `first_feature` on.
#pragma once

#include "xla_ffi/kernels/attention/softmax.cuh"
#include "xla_ffi/kernels/decoding/results.cuh"
#include "xla_ffi/kernels/sm90/decode/wide_products.cuh"

namespace jax_fattn::hopper::decode {

using Softmax = OnlineSoftmax<Element, kKeyTile, kOwnValueSize, kLaneVectors>;
using NarrowP = Softmax::NarrowP;
using Sums = Softmax::Sums;

// Where a warp is among the tiles that hold the values.
#if SHARES_POOL
INLINE auto& AtValues(PipelineStates& states) { return states.keys; }
INLINE auto ValueTile(Shared& shared, PipelineStates& states) {
  return shared.key[states.keys.stage()];
}
#else
INLINE auto& AtValues(PipelineStates& states) { return states.values; }
INLINE auto ValueTile(Shared& shared, PipelineStates& states) {
  return shared.value[states.values.stage()];
}
#endif

INLINE void StartSums(Shared& shared, PipelineStates& states, int first_feature, const NarrowP& P,
                      bool adds, Sums& out) {
  const SmemDescriptor value = ValueTile(shared, states).From(0, first_feature / kPanelWidth);
#pragma unroll
  for (int i = 0; i < kKeyTile / 16; ++i) WgmmaByRows<Element>(out, P[i], value, i, adds || i > 0);
  WgmmaCommit();
}

}  // namespace jax_fattn::hopper::decode
