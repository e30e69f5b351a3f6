// A step's bias, ALiBi and dropout, as a warpgroup applies them.
#ifndef XLA_FFI_KERNELS_SM90_FORWARD_TERMS_CUH_
#define XLA_FFI_KERNELS_SM90_FORWARD_TERMS_CUH_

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
  }

  // Then most tiles would outgrow the softmax's reference.
  INLINE bool IsSteep() const { return kHasSlopes && slope_ * kKeyTile > 6; }

  // `index` is that of the step's slot for this unit.
  INLINE void AddTo(Logits& logits, float scale, const Shared& shared, int index) const {
#if HAS_BIAS
    ScaleAndAdd(logits, scale, shared.bias[index], SharedAddress(shared.kept_keys, index), slope_,
                distance_);
#else
    ScaleAndAdd(logits, scale, Tile<8, kKeyTile>(0), 0, slope_, distance_);
#endif
  }

  INLINE void Drop(const Params& p, Narrowed<Element, kKeyTile>& weights) const {
    DropWeights<Element>(p.terms, weights, words_.of_queries,
                         [&](int j) { return words_.OfColumn(j); });
  }

 private:
  float slope_ = 0, distance_ = 0;  // The second is of the lane's first query and key.
  DropoutWords<kKeyTile> words_;
};

}  // namespace jax_fattn::hopper::forward

#endif  // XLA_FFI_KERNELS_SM90_FORWARD_TERMS_CUH_
