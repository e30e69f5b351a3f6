// A lane's sums of weighted values. For the remainders, eight columns of ones follow the first
// panel of values, so that the same product sums the weights as they were rounded. By any
// other instruction, that makes a kernel with a plain score a tenth slower.
#pragma once

#include "xla_ffi/kernels/attention/softmax.cuh"
#include "xla_ffi/kernels/sm90/forward/shared.cuh"

namespace jax_fattn::hopper::forward {

// They lie after Shared. Dropout would leave some weights out of their sum, and four warpgroups
// have no registers for it.
inline constexpr int kOnesBytes = 16 * kRowBytes;
inline constexpr bool kHasOnes = kKeepsRemainders && !kHasDropout && kWarpgroups < 4 &&
                                 sizeof(Shared) + kOnesBytes <= kSharedBytes;

INLINE void PutOnes(Shared& shared) {
  for (int i = threadIdx.x; kHasOnes && i < kOnesBytes / 4; i += blockDim.x)
    reinterpret_cast<uint32_t*>(&shared + 1)[i] = Pack<Element>(1, 1);
}

class Sums {
  static constexpr int kCount = kValueSize / 2, kOfPanel = kPanelWidth / 2;
  static constexpr int kFirst = kHasOnes ? kOfPanel + 4 : kCount;
  static constexpr int kRest = kHasOnes && kCount > kOfPanel ? kCount - kOfPanel : 0;

 public:
  using Softmax = OnlineSoftmax<Element, kKeyTile, kValueSize>;

  INLINE void StartAdding(const Softmax::NarrowP& P, const Shared& shared, int stage, bool adds) {
    const SmemDescriptor values = shared.Values(stage).From(0);
#pragma unroll
    for (int i = 0; i < kKeyTile / 16; ++i) {
      const uint64_t first =
          kHasOnes ? values.RowsBeside(i, SharedAddress(&shared + 1)) : values.Rows(i);
      Wgmma<Element, kByRows>(first_, P[i], first, adds || i > 0);
      if constexpr (kRest > 0) AddRest(rest_, P[i], values.Rows(i, 1), adds || i > 0);
    }
    WgmmaCommit();
  }

  // So many later products may still be running.
  template <int kPending>
  INLINE void Wait() {
    WgmmaWait<kPending>(first_);
    if (kRest > 0) Pin(rest_);
  }

  INLINE void Rescale(const float (&factors)[2]) {
    Softmax::Rescale(first_, factors);
    if (kRest > 0) Softmax::Rescale(rest_, factors);
  }

  INLINE void Read(Softmax::Sums& out) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) out[i] = i < kCount - kRest ? first_[i] : rest_[i - kOfPanel];
  }

  INLINE float OfOnes(int second) const { return first_[kFirst - 4 + 2 * second]; }

 private:
  template <typename Rest>
  INLINE static void AddRest(Rest& rest, const uint32_t (&P)[4], uint64_t values, bool adds) {
    Wgmma<Element, kByRows>(rest, P, values, adds);
  }

  // Left undefined, they make NVRTC 12.8 run the products one at a time.
  float first_[kFirst] = {}, rest_[kRest ? kRest : 1] = {};
};

}  // namespace jax_fattn::hopper::forward
