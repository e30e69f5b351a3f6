// A step's bias, ALiBi, dropout and traced scale, as a warpgroup applies them.
#pragma once

#include "xla_ffi/kernels/sm90/forward/visibility.cuh"

namespace jax_fattn::hopper::forward {

class StepTerms {
 public:
  // From the addresses of the unit's terms and of the step.
  INLINE void Read(uint32_t unit, uint32_t step) {
    struct Start {
      int32_t query, key;
    };
    struct Alibi {
      int32_t position;
      float slope;
    };
    const auto start = ReadWordsAsWarp<Start>(unit);
    const int key = start.key + ReadWordsAsWarp<int>(step + sizeof(Step) - sizeof(int));
    if constexpr (kHasSlopes) {
      const auto [position, slope] = ReadWordsAsWarp<Alibi>(unit + sizeof(Start) + sizeof(Seeds));
      slope_ = slope, distance_ = position + QueryOfLane(0) - key - ColumnOfLane(0);
    }
    if (kHasDropout) words_.Find(ReadWordsAsWarp<Seeds>(unit + sizeof(Start)), start.query, key);
    constexpr int kScaleAt = sizeof(Start) + sizeof(Seeds) + sizeof(Alibi) + 2 * sizeof(int);
    if (kHasScales) scale_ = ReadWordsAsWarp<float>(unit + kScaleAt);
  }

  // What multiplies a dot product inside a cap's tanh, and then what multiplies that or the
  // product.
  INLINE float InnerScale(const Params& p) const { return Scaled(p.inner_scale, scale_); }
  INLINE float OuterScale(const Params& p) const {
    return kHasCap ? p.scale : Scaled(p.scale, scale_);
  }
  INLINE float ScaleOfSoftmax(const Params& p) const { return kHasAddend ? 1 : OuterScale(p); }

  // Then most tiles would outgrow the softmax's reference.
  INLINE bool IsSteep() const { return kHasSlopes && slope_ * kKeyTile > 6; }

  // `index` is that of the step's stage for this unit.
  INLINE void AddTo(Logits& logits, float scale, const Shared& shared, int index) const {
#if HAS_BIAS
    ScaleAndAdd(logits, scale, shared.bias[index], SharedAddress(shared.kept_keys, index), slope_,
                distance_);
#else
    ScaleAndAdd(logits, scale, Tile<8, kKeyTile>(0), 0, slope_, distance_);
#endif
  }

  // The first few keys nearly always settle it.
  INLINE static void FindShown(const uint32_t (&visible)[2], const Shared& shared, int index,
                               ShownQueries& shown) {
#if HAS_BIAS
    const uint32_t kept_keys = SharedAddress(shared.kept_keys, index);
    if (!shown.MayGrow(visible)) return;
    shown.Look(visible, [&](auto visit) { ReadBias<8>(shared.bias[index], kept_keys, visit); });
    if (!shown.MayGrow(visible)) return;
    shown.Look(visible,
               [&](auto visit) { ReadBias<kKeyTile / 2>(shared.bias[index], kept_keys, visit); });
#endif
  }

  INLINE void Drop(const Params& p, Narrowed<Element, kKeyTile>& P) const {
    DropP<Element>(p.terms, P, words_.of_queries, [&](int j) { return words_.OfColumn(j); });
  }

 private:
  float slope_ = 0, distance_ = 0;  // The second is of the lane's first query and key.
  float scale_ = 1;
  DropoutWords<kKeyTile> words_;
};

}  // namespace jax_fattn::hopper::forward
