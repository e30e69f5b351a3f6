// A warpgroup's sums of weighted values: its features of a unit's output, from `first_feature` on.
#ifndef XLA_FFI_KERNELS_SM90_SERVING_SUMS_CUH_
#define XLA_FFI_KERNELS_SM90_SERVING_SUMS_CUH_

#include "xla_ffi/kernels/common/softmax.cuh"
#include "xla_ffi/kernels/sm90/serving/visibility.cuh"

namespace jax_fattn::hopper::serving {

using Softmax = OnlineSoftmax<Element, kKeyTile, kOwnValueSize, HAS_FEW_VECTORS ? 1 : 2>;
using Weights = Softmax::Weights;
using Sums = Softmax::Sums;

// Where a warp is among the tiles that hold the values.
#if SHARES_POOL
INLINE auto& AtValues(Cursors& at) { return at.keys; }
INLINE auto ValueTile(Shared& shared, Cursors& at) { return shared.key[at.keys.slot()]; }
#else
INLINE auto& AtValues(Cursors& at) { return at.values; }
INLINE auto ValueTile(Shared& shared, Cursors& at) { return shared.value[at.values.slot()]; }
#endif

INLINE void StartSums(Shared& shared, Cursors& at, int first_feature, const Weights& weights,
                      bool adds, Sums& out) {
  const Operand value = ValueTile(shared, at).From(0, first_feature / kPanelWidth);
#pragma unroll
  for (int i = 0; i < kKeyTile / 16; ++i)
    MultiplyRows<Element>(out, weights[i], value, i, adds || i > 0);
  CommitProducts();
}

// One of a lane's two vectors, in the results or among the partials.
struct Destination {
  INLINE Destination(const Params& p, const Item& item, int unit, int second) : second(second) {
    const int vector = VectorOfLane(unit, second), first_partial = ReadAsWarp(item.partial);
    exists = vector < ReadAsWarp(item.vectors), is_part = first_partial >= 0;
    place = p.PlaceOf(ReadAsWarp(item.row), ReadAsWarp(item.first_query), ReadAsWarp(item.kv_head),
                      ReadAsWarp(item.first_vector) + vector);
    if (is_part) place.vector = place.scalar = first_partial + vector;
  }

  INLINE void Store(const Params& p, int first_feature, const Sums& out, float factor) const {
    constexpr int kWords = VALUE_SIZE / 8 / kSharers;
    const int64_t first = int64_t{place.vector} * VALUE_SIZE + first_feature;
    if (is_part) {
      StoreWideRow(out, second, factor, p.partial_out + first, exists, kWords);
    } else {
      StoreOutput<Element, kKeepsRemainders>(
          out, second, factor, static_cast<uint4*>(p.out) + first / 8,
          reinterpret_cast<uint2*>(p.remainders.out) + first / 8, exists, kWords);
    }
  }

  int second;
  bool exists, is_part;
  Place place;
};

}  // namespace jax_fattn::hopper::serving

#endif  // XLA_FFI_KERNELS_SM90_SERVING_SUMS_CUH_
