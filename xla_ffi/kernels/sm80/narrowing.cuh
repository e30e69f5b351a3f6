// Narrows P and dS for the products that take them, and for dbias.
#pragma once

#include "xla_ffi/kernels/sm80/variant.cuh"

namespace jax_fattn::portable {

INLINE void Narrow(const Logits& x, NarrowP& P) {
#pragma unroll
  for (int i = 0; i < 2 * kLaneColumns; i += 2) SetP<Element>(P, i, x[i], x[i + 1]);
}

// Stores a lane's columns of a chunk, from `key` on, in the matrix that a head has.
INLINE void StoreToDBias(const Params& p, int head, int line, int key,
                         const float (&x)[kLaneColumns]) {
  char* const first = const_cast<char*>(p.dbias.Line(p.dbias.IndexOf(head), line));
  if (kIsWide<Bias> || p.is_dbias_wide) {
    float4* const to = reinterpret_cast<float4*>(first) + key / 4;
    to[0] = {x[0], x[1], x[2], x[3]}, to[1] = {x[4], x[5], x[6], x[7]};
  } else {
    reinterpret_cast<uint4*>(first)[key / 8] = {Pack<Bias>(x[0], x[1]), Pack<Bias>(x[2], x[3]),
                                                Pack<Bias>(x[4], x[5]), Pack<Bias>(x[6], x[7])};
  }
}

// A power of two for each of a slab's rows, by which its logits' gradient fits float16.
class Headroom {
 public:
  // Shrinks `dS`, and where that takes a smaller factor, also what has been summed from them.
  template <int kCount>
  INLINE void Fit(Logits& dS, float (&sums)[kCount]) {
    if (!kIsHalf<Element>) return;
    float peaks[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kLaneColumns; ++i) {
      dS[i] *= factors_[i / 2 % 2];
      peaks[i / 2 % 2] = fmaxf(peaks[i / 2 % 2], fabsf(dS[i]));
    }
    if (!__any_sync(~0u, fmaxf(peaks[0], peaks[1]) > kLargest)) return;
    is_used_ = true;
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const float peak = MaxOfQuad(peaks[second]);
      const int exponent = peak > kLargest ? 127 + 12 - (__float_as_int(peak) >> 23) : 0;
      const float step = __int_as_float((127 + exponent) << 23);
      factors_[second] *= step;
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j) dS[ElementOf(second, j)] *= step;
#pragma unroll
      for (int j = 0; j < kCount / 2; ++j) sums[ElementOf(second, j)] *= step;
    }
  }

  // Whether any row of the warp has been shrunk.
  INLINE bool IsUsed() const { return is_used_; }

  // What multiplies a row's sums in place of `scale`.
  INLINE float Undo(int second, float scale) const {
    return kIsHalf<Element> ? scale / factors_[second] : scale;
  }

 private:
  static constexpr float kLargest = 1 << 15;

  float factors_[2] = {1, 1};
  bool is_used_ = false;
};

}  // namespace jax_fattn::portable
