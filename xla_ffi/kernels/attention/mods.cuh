// A user's functions on a lane's share of a tile.
#pragma once

#include "xla_ffi/kernels/attention/mod_math.cuh"
// This one needs the names above.
#include "xla_ffi/kernels/attention/mod_pairs.h"
#include "xla_ffi/kernels/attention/sequences.h"

namespace jax_fattn {

#ifdef SCORE_MOD
inline constexpr bool kHasScoreMod = true;
#else
inline constexpr bool kHasScoreMod = false;
#endif
#ifdef MASK_MOD
inline constexpr bool kHasMaskMod = true;
#else
inline constexpr bool kHasMaskMod = false;
#endif
// Then it adds to the logit what does not depend on it.
inline constexpr bool kModAdds = !kHasScoreMod || IS_SET(SCORE_MOD_ADDS);

// A lane's two rows and its columns, counted from its first. The rows are tokens of kRows. Its
// first key is a multiple of kAlignment.
template <Side kRows, int kAlignment = 1>
struct WgmmaLayout {
  static constexpr Side kRowSide = kRows;
  static constexpr int kKeyWords = kAlignment, kRowStep = 8;
  static constexpr int Column(int j) { return j / 2 * 8 + j % 2; }
};

// The same, where a lane's rows are neighbours and its columns too.
template <Side kRows>
struct DenseLayout {
  static constexpr Side kRowSide = kRows;
  static constexpr int kKeyWords = kRows == kQuerySide ? 4 : 2, kRowStep = 1;
  static constexpr int Column(int j) { return j; }
};

// Where a lane's first pair lies. The head is within its row, and the tokens too.
template <typename Layout>
struct LanePlace : Layout {
  INLINE LanePlace(int row = 0, int head = 0, int query = 0, int key = 0)
      : row(row), head(head), query(query), key(key) {}

  INLINE mod::Pair<Layout::kKeyWords> At(const ModParams& p, int second, int j) const {
    return At(mod::HeadTerms(p, row, head), second, j);
  }

  INLINE mod::Pair<Layout::kKeyWords> At(const mod::HeadTerms& terms, int second, int j) const {
    const int of_row = second * Layout::kRowStep, of_column = Layout::Column(j);
    constexpr bool kByQueries = Layout::kRowSide == kQuerySide;
    return {terms, query, key, kByQueries ? of_row : of_column, kByQueries ? of_column : of_row};
  }

  // Clears the bits of those of the lane's kColumns columns that the mask_mod hides.
  template <int kColumns>
  INLINE void KeepShown(const ModParams& p, uint32_t (&columns)[2]) const {
    // It goes by batches, since the products in flight have most of the registers.
    constexpr int kBatch = kColumns % 8 ? 4 : 8;
    LanePlace later = *this;
#pragma unroll 1
    for (int first = 0; first < kColumns; first += kBatch) {
#pragma unroll
      for (int second = 0; second < 2; ++second) {
        uint32_t hidden = 0;
#pragma unroll
        for (int j = 0; j < kBatch; ++j)
          hidden |= mod::IsShownAt(later.At(p, second, j)) ? 0 : 1 << j;
        columns[second] &= ~(hidden << first);
      }
      (Layout::kRowSide == kQuerySide ? later.key : later.query) += Layout::Column(kBatch);
    }
  }

  int row, head, query, key;
};

}  // namespace jax_fattn
