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
    if constexpr (kHasDropout) {
      const auto seeds = ReadWordsAsWarp<Seeds>(unit + sizeof(Start));
#pragma unroll
      for (int second = 0; second < 2; ++second)
        of_queries_[second] = DropoutWord(seeds, kQuerySide, start.query + QueryOfLane(second));
#pragma unroll
      for (int i = 0; i < CeilDiv(kKeyTile, 32); ++i)
        of_keys_[i] = DropoutWord(seeds, kKeySide, key + 32 * i + Lane());
    }
  }

  // Then most tiles would outgrow the softmax's reference.
  INLINE bool IsSteep() const { return kHasSlopes && slope_ * kKeyTile > 6; }

  // `index` is that of the step's slot for this unit.
  INLINE void ScaleAndAdd(float scale, const Shared& shared, int index, Logits& logits) const {
    uint32_t kept[4] = {};
#pragma unroll
    for (int step = 0; step < kKeyTile / 16; ++step) {
      float2 pairs[4] = {};
      ReadBias(shared, index, step, kept, pairs);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float bias = i % 2 ? pairs[i / 2].y : pairs[i / 2].x;
        const int nearer = 16 * step + i / 4 * 8 + i % 2 - i / 2 % 2 * 8;
        float& logit = logits[8 * step + i];
        logit = fmaf(logit, scale, WithSlope(bias, slope_, distance_ - nearer));
      }
    }
  }

  INLINE void Drop(const Params& p, Narrowed<Element, kKeyTile>& weights) const {
    DropWeights<Element>(p.terms, weights, of_queries_, [&](int j) {
      return __shfl_sync(~0u, of_keys_[j / 8], ColumnOfLane(j % 8));
    });
  }

 private:
  // Of 16 keys, in the order of the logits. `kept` lasts for two steps.
  INLINE static void ReadBias(const Shared& shared, int index, int step, uint32_t (&kept)[4],
                              float2 (&pairs)[4]) {
#if HAS_BIAS
    const auto tile = shared.bias[index];
    const int first_query = threadIdx.x / 32 % 4 * 16;
    if (kHasKeptKeys && step % 2 == 0)
      LoadFragment(SharedAddress(shared.kept_keys, index) + step * 32 + Lane() / 8 * 16, kept);
    uint32_t words[4];
    if constexpr (!kIsWide<Bias>) {
      LoadFragment(kBiasHasLines ? tile.FragmentAddress(first_query, step)
                                 : tile.RowAddress(0, step / 4) + step % 4 * 32 + Lane() / 16 * 16,
                   words);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t own_kept = kept[step % 2 * 2 + i / 2];
      if constexpr (kIsWide<Bias>) {
        const int row = kBiasHasLines ? first_query + RowInWarp(0) : 0, word = 4 * step + i / 2 * 2;
        const uint32_t first = tile.WordAddress(row, Lane() % 4 / 2) + Lane() % 2 * 8;
        uint32_t two[2];
        LoadWord((first ^ word % 8 * 16) + word / 8 * tile.kPanelBytes +
                     kBiasHasLines * (i % 2) * 8 * kRowBytes,
                 two);
        pairs[i] = WidePair(two[0], two[1], own_kept);
      } else {
        pairs[i] = Unpack<Bias>(WithKeptKeys(words[i], own_kept));
      }
    }
#endif
  }

  float slope_ = 0, distance_ = 0;  // The second is of the lane's first query and key.
  uint32_t of_queries_[2], of_keys_[CeilDiv(kKeyTile, 32)];
};

}  // namespace jax_fattn::hopper::forward

#endif  // XLA_FFI_KERNELS_SM90_FORWARD_TERMS_CUH_
