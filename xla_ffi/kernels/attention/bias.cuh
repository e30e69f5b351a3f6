// A bias's words, and the queries that it masks.
#pragma once

#include "xla_ffi/kernels/attention/remainders.cuh"
#include "xla_ffi/kernels/attention/score.cuh"

namespace jax_fattn {

// Hides the keys of a bias's word, except where `kept` has ones.
INLINE uint32_t WithKeptKeys(uint32_t word, uint32_t kept) {
  constexpr uint32_t kHidden = kIsWide<Bias> ? 0xff800000 : kIsHalf<Bias> ? 0xfc00fc00 : 0xff80ff80;
  return kHasKeptKeys ? (word & kept) | (kHidden & ~kept) : word;
}

// Two neighbours of a float32 bias, and the two halves that say if they are kept.
INLINE float2 WidePair(uint32_t first, uint32_t second, uint32_t kept) {
  return {__uint_as_float(WithKeptKeys(first, __byte_perm(kept, 0, 0x1010))),
          __uint_as_float(WithKeptKeys(second, __byte_perm(kept, 0, 0x3232)))};
}

// Finds which of a lane's two rows have a key that the bias does not mask. The logits cannot tell,
// since dot products may be as low.
class ShownQueries {
 public:
  INLINE void Restart() { rows_ = 0; }

  // Whether a look at these sets of columns could tell the warp more.
  INLINE bool MayGrow(const uint32_t (&visible)[2]) const {
    return __any_sync(~0u, (visible[0] && !(rows_ & 1)) || (visible[1] && !(rows_ & 2)));
  }

  // `read(visit)` calls `visit(element, bias)` for some of the lane's elements.
  template <typename Read>
  INLINE void Look(const uint32_t (&visible)[2], const Read& read) {
    const uint2 shown = Columns(visible, read);
    rows_ |= IsAnyInQuad(shown.x) + 2 * IsAnyInQuad(shown.y);
  }

  // A few keys nearly always show every lane both its rows. The warp's later tiles then cost no
  // vote.
  template <typename Read>
  INLINE bool IsSettledBy(const uint32_t (&visible)[2], const Read& read) {
    if (rows_ == kSettled) return true;
    const uint2 shown = Columns(visible, read);
    if (!__all_sync(~0u, shown.x && shown.y)) return false;
    return rows_ = kSettled, true;
  }

  // A masked row has no weights.
  INLINE Totals Mask(int second, const Totals& totals) const {
    return !kHasBias || rows_ >> second & 1 ? totals : Totals{totals.reference, 0, 0};
  }

 private:
  static constexpr uint32_t kSettled = ~0u;

  template <typename Read>
  INLINE static uint2 Columns(const uint32_t (&visible)[2], const Read& read) {
    uint32_t shown[2] = {};
    read([&](int i, float bias) {
      if (!(bias < kMaskingBias)) shown[i / 2 % 2] |= 1u << (i / 4 * 2 + i % 2);
    });
    return {shown[0] & visible[0], shown[1] & visible[1]};
  }

  uint32_t rows_ = 0;
};

}  // namespace jax_fattn
