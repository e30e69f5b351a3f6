// Where a lane's two vectors go: to the results, or to the slots of a split.
#pragma once

#include "xla_ffi/kernels/attention/merge.cuh"
#include "xla_ffi/kernels/decoding/item.cuh"

namespace jax_fattn::decoding {

struct Destination {
  INLINE Destination(const Params& p, const Item& item, int unit, int second) : second(second) {
    const int vector = VectorOfLane(unit, second), first_slot = ReadAsWarp(item.slot);
    exists = vector < ReadAsWarp(item.vectors), is_split = first_slot >= 0;
    place = p.PlaceOf(ReadAsWarp(item.row), ReadAsWarp(item.first_query), ReadAsWarp(item.kv_head),
                      ReadAsWarp(item.first_vector) + vector);
    if (is_split) place.vector = place.scalar = first_slot + vector;
  }

  // Gives what multiplies the vector's sums.
  INLINE float StoreTotals(const Params& p, const Totals& totals, bool is_speaker = true) const {
    const float sink = p.sinks && !is_split ? __ldg(p.sinks + place.head) : -Infinity();
    const bool speaks = is_speaker && exists && Lane() % 4 == 0;
    StoreSplit(speaks && is_split, totals, p.split_totals + place.scalar);
    StoreScalars<Element, kKeepsRemainders>(speaks && !is_split, totals, p.lse, p.remainders,
                                            place.scalar);
    if (kFindsMax) StoreIf(speaks && !is_split, p.max_logits + place.scalar, totals.reference);
    return FactorOf(totals, sink);
  }

  // The value is shared out among kSharers warps, and this one's features start at `first_feature`.
  template <int kSharers, int kCount>
  INLINE void Store(const Params& p, int first_feature, const float (&out)[kCount],
                    float factor) const {
    constexpr bool kIsUneven = kSharers > 1 && 2 * kCount * kSharers > VALUE_SIZE;
    const int words = kIsUneven ? (VALUE_SIZE - first_feature) / 8 : VALUE_SIZE / 8 / kSharers;
    const int64_t first = int64_t{place.vector} * VALUE_SIZE + first_feature;
    if (is_split || kIsWide<Element>) {
      float* const all = is_split ? p.split_out : static_cast<float*>(p.out);
      StoreWideRow(out, second, factor, all + first, exists, words);
    } else {
      StoreOutput<Element, kKeepsRemainders, kIsUneven>(
          out, second, factor, static_cast<uint4*>(p.out) + first / 8,
          reinterpret_cast<uint2*>(p.remainders.out) + first / 8, exists, words);
    }
  }

  int second;
  bool exists, is_split;
  ResultPlace place;
};

}  // namespace jax_fattn::decoding
