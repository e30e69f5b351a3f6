// The scales by which a consumer makes logits of 8-bit dot products.
#pragma once

#include "xla_ffi/kernels/attention/remainders.h"
#include "xla_ffi/kernels/sm90/forward/visibility.cuh"

namespace jax_fattn::hopper::forward {

#if HAS_INT8_LOGITS

// Those of the tile whose keys have arrived. They outlast its stage by a step.
class TileScales {
  using Record = eight_bits::ScaleRecord;

 public:
  INLINE TileScales(const Shared& shared, const PipelineStates& states)
      : address_(SharedAddress(shared.records, states.keys.stage_and_phase())) {}

  INLINE void ReadGroups(int record, float (&scales)[4]) const {
    uint32_t words[4];
    LoadWord(address_ + record * sizeof(Record) + Lane() % 4 * sizeof(words), words);
#pragma unroll
    for (int i = 0; i < 4; ++i) scales[i] = __uint_as_float(words[i]);
  }
  INLINE float OfLane() const {
    return __int_as_float(LoadInteger(address_ + Lane() % 4 * sizeof(Record::of_groups[0])));
  }
  INLINE float OfValues() const {
    return __int_as_float(LoadInteger(address_ + OFFSET_OF(Record, of_values)));
  }

  // The dots are of the keys from kFirst on, and `origin` has been added to them.
  template <int kFirst, int kCount>
  INLINE void MakeLogits(const int (&dots)[kCount], float (&logits)[kCount], int origin = 0) const {
    ForEach<kFirst, kCount>(OFFSET_OF(Record, of_keys), [&](int i, int scale) {
      logits[i] = (dots[i] - origin) * __int_as_float(scale);
    });
  }

  // Calls `visit(element, power)`.
  template <typename Visit>
  INLINE void ForEachValuePower(const Visit& visit) const {
    ForEach<0, kKeyTile / 2>(OFFSET_OF(Record, value_powers),
                             [&](int i, int power) { visit(i, __int_as_float(power)); });
  }

 private:
  template <int kFirst, int kCount, typename Visit>
  INLINE void ForEach(uint32_t array, const Visit& visit) const {
#pragma unroll
    for (int j = 0; j < kCount / 2; j += 4) {
      const int key = kFirst + 4 * j;
      uint32_t four[4];
      LoadWord(address_ + key / eight_bits::kRecordKeys * sizeof(Record) + array +
                   key % eight_bits::kRecordKeys * 4 + Lane() % 4 * 16,
               four);
#pragma unroll
      for (int i = 0; i < 8; ++i) visit(ElementOf(i % 2, j + i / 2), four[i / 2]);
    }
  }

  uint32_t address_;
};

#endif

// What is left to apply to one of a lane's rows, after the keys' scales.
struct RowScale {
  float size, shift = 0, of_values = 1;
  bool is_negative = false;

  // `unit` is the address of a UnitScore, and `index` that of its Destination.
  INLINE static RowScale Read(const Shared& shared, uint32_t unit, int index, int second) {
#if HAS_INT8_LOGITS
    const float scale = READ_FIELD(UnitScore, dot_scale, unit);
    uint32_t own[2];
    LoadWord(SharedAddress(shared.query_scales, index) + sizeof(own) * QueryOfLane(second), own);
    return {Usable(scale * __uint_as_float(own[0])), scale * __uint_as_float(own[1])};
#elif HAS_FP8_VALUES
    const float scale = READ_FIELD(UnitScore, dot_scale, unit);
    return {Usable(fabsf(scale)), 0,
            scale == scale ? READ_FIELD(UnitScore, value_scale, unit) : scale, scale < 0};
#else
    return {};
#endif
  }

  // Adds the query's product with the keys' centre, which also tells of a query that is NaN.
  INLINE void Shift(Totals& totals) const {
    if (totals.exact == 0) return;
    totals.reference += shift;
    if (shift != shift) totals.exact = shift;
  }

 private:
  // The softmax multiplies -inf by it.
  INLINE static float Usable(float scale) {
    return fminf(fmaxf(scale, kLeastFloat), kLargestFloat);
  }
};

}  // namespace jax_fattn::hopper::forward
