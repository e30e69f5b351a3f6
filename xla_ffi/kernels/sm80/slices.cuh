// Heads above 256 are cut into slices of their features. A block has a row of warps for each slice,
// with shared memory of its own. All rows take the same steps, and add up their dot products.
#pragma once

#include "xla_ffi/kernels/common/order.cuh"
#include "xla_ffi/kernels/sm80/variant.cuh"

namespace jax_fattn::portable {

static_assert(kSlices == 1 || (!kIsWide<Element> && kPass <= kDBias && kPass != kBackward));

// These are of the thread's slice of vectors of kSize. The last may be shorter, or empty.
template <int kSize>
inline constexpr int kWidthOf = kTiling.WidthOf(kSize);

template <int kSize>
INLINE int FirstFeature() {
  return Slice() * kWidthOf<kSize>;
}

template <int kSize>
INLINE int FeaturesOf() {
  return kSize == kSlices * kWidthOf<kSize> ? kWidthOf<kSize>
                                            : min(kWidthOf<kSize>, kSize - FirstFeature<kSize>());
}

// The same warp of each slice calls this. All get the same bits, since they add in pairs.
INLINE void AddOtherSlices(Logits (&dots)[kSlabs]) {
  constexpr int kFirstBarrier = 8, kWords = kSlabs * kLaneColumns / 2;
  static_assert(kSlices == 1 || kThreads / 32 <= 16 - kFirstBarrier);
  if (kSlices == 1) return;
  const auto meet = [] { BarSync(kFirstBarrier + threadIdx.x / 32, 32 * kSlices); };
  const auto address = [](int other, int word) {
    return FixedAddress(Slice() ^ other) + kMemory.dots + 16 * (word * kThreads + threadIdx.x);
  };
  meet();  // The last ones have been read.
#pragma unroll
  for (int word = 0; word < kWords; ++word) {
    const float* x = dots[word % kSlabs] + word / kSlabs * 4;
    StoreWord(address(0, word), {__float_as_uint(x[0]), __float_as_uint(x[1]),
                                 __float_as_uint(x[2]), __float_as_uint(x[3])});
  }
  meet();
#pragma unroll
  for (int word = 0; word < kWords; ++word) {
    uint32_t got[4][4];
#pragma unroll
    for (int other = 1; other < kSlices; ++other) LoadWord(address(other, word), got[other]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float& x = dots[word % kSlabs][word / kSlabs * 4 + i];
      x += __uint_as_float(got[1][i]);
      if (kSlices == 4) x += __uint_as_float(got[2][i]) + __uint_as_float(got[3][i]);
    }
  }
}

}  // namespace jax_fattn::portable
