// A warpgroup's sums of weighted values: its features of a unit's output, from `first_feature` on.
#pragma once

#include "xla_ffi/kernels/attention/merge.cuh"
#include "xla_ffi/kernels/attention/softmax.cuh"
#include "xla_ffi/kernels/sm90/decode/visibility.cuh"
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

// One of a lane's two vectors, in the results or among the slots.
struct Destination {
  INLINE Destination(const Params& p, const Item& item, int unit, int second) : second(second) {
    const int vector = VectorOfLane(unit, second), first_slot = ReadAsWarp(item.slot);
    exists = vector < ReadAsWarp(item.vectors), is_split = first_slot >= 0;
    place = p.PlaceOf(ReadAsWarp(item.row), ReadAsWarp(item.first_query), ReadAsWarp(item.kv_head),
                      ReadAsWarp(item.first_vector) + vector);
    if (is_split) place.vector = place.scalar = first_slot + vector;
  }

  INLINE void Store(const Params& p, int first_feature, const Sums& out, float factor) const {
    constexpr int kWords = VALUE_SIZE / 8 / kSharers;
    const int64_t first = int64_t{place.vector} * VALUE_SIZE + first_feature;
    if (is_split || kIsWide<Element>) {
      float* const all = is_split ? p.split_out : static_cast<float*>(p.out);
      StoreWideRow(out, second, factor, all + first, exists, kWords);
    } else {
      StoreOutput<Element, kKeepsRemainders>(
          out, second, factor, static_cast<uint4*>(p.out) + first / 8,
          reinterpret_cast<uint2*>(p.remainders.out) + first / 8, exists, kWords);
    }
  }

  int second;
  bool exists, is_split;
  ResultPlace place;
};

}  // namespace jax_fattn::hopper::decode
