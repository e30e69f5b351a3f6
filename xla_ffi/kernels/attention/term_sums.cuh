// The gradients of a score_mod's terms. A warp sums its share of a tile by query, key, head,
// diagonal or entry, and adds what is left to global memory.
#pragma once

#include "xla_ffi/kernels/attention/exact_sum.h"
#include "xla_ffi/kernels/attention/score.cuh"
#include "xla_ffi/kernels/common/accumulator.cuh"

namespace jax_fattn {

inline constexpr bool kSumsTerms = mod::kSumCount > 0;
inline constexpr bool kWeightsNeedLogit = IS_SET(WEIGHTS_NEED_LOGIT);
inline constexpr bool kHasExactSums = IS_SET(HAS_EXACT_SUMS);

// One head's gradient of a term.
class TermGradient {
 public:
  INLINE TermGradient(uint32_t* words, float factor) : words_(words), factor_(factor) {}

  INLINE void Add(bool speaks, int place, float x) const {
    x *= factor_;
    if constexpr (kHasExactSums) {
      if (speaks && x != 0) AddExactly(words_, place, __float_as_uint(x));
      __syncwarp();
    } else {
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p red.global.add.f32 [%1], %2; }" ::"r"(
                       uint32_t{speaks}),
                   "l"(words_ + place), "f"(x));
    }
  }

 private:
  uint32_t* words_;
  float factor_;
};

// A lane sends one half of its values to its partner, and adds the partner's to the other.
template <int kCount>
INLINE void KeepHalf(float* x, bool keeps_upper, int partner) {
  constexpr int kHalf = CeilDiv(kCount, 2);
#pragma unroll
  for (int i = 0; i < kHalf; ++i) {
    const float lower = x[i], upper = i + kHalf < kCount ? x[i + kHalf] : 0;
    x[i] = (keeps_upper ? upper : lower) + __shfl_sync(~0u, keeps_upper ? lower : upper, partner);
  }
}

// `Addend(second, j)` gives the lane's addends, and `Place(second, j)` their entries of a table.
template <typename Layout, int kColumns, typename Addend, typename Place>
class WarpSum {
 public:
  INLINE WarpSum(TermGradient to, const Addend& addend, const Place& place)
      : to_(to), addend_(addend), place_(place) {}

  INLINE void ByRow(int first) const {
    float sums[] = {OfRow(0), OfRow(1)};
    KeepHalf<2>(sums, Lane() & 1, Lane() ^ 1);
    sums[0] += __shfl_xor_sync(~0u, sums[0], 2);
    to_.Add(!(Lane() & 2), first + Lane() % 2 * Layout::kRowStep, sums[0]);
  }

  INLINE void ByColumn(int first) const {
    float sums[kColumns];
#pragma unroll
    for (int j = 0; j < kColumns; ++j) sums[j] = addend_(0, j) + addend_(1, j);
    KeepHalf<kColumns>(sums, Lane() & 16, Lane() ^ 16);
    KeepHalf<kColumns / 2>(sums, Lane() & 8, Lane() ^ 8);
    KeepHalf<kColumns / 4>(sums, Lane() & 4, Lane() ^ 4);
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j)
      to_.Add(true, first + Layout::Column(Lane() / 4 * (kColumns / 8)) + j, sums[j]);
  }

  // Each lane adds to a slot of its own, which is quicker than to sum the lanes first.
  INLINE void ByHead(uint32_t warp) const {
    const float sum = OfRow(0) + OfRow(1);
    if constexpr (kHasExactSums) {
      to_.Add(Lane() == 0, warp % kExactHeadSlots, SumOfWarp(sum));
    } else {
      to_.Add(true, (32 * warp + Lane()) % kHeadSlots, sum);
    }
  }

  // `first` is the diagonal of the lane's first pair.
  INLINE void ByDiagonal(int first) const {
    if constexpr (Layout::kRowStep == 8) {
      ByDiagonalOfWgmma(first);
    } else {
      ByDiagonalOfNeighbours(first);
    }
  }

  // It goes diagonal by diagonal, since pairs on one often share an entry. So do all pairs where an
  // index is clipped.
  INLINE void ByEntry() const {
    constexpr int kShift = Layout::kRowStep == 8 ? 2 : 1;
    int last = place_(1, 0);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 2 * (kColumns + kShift); ++i) {
      const int second = 1 - i % 2, j = i / 2 - kShift * (1 - second);
      if (j < 0 || j >= kColumns) continue;
      const int place = place_(second, j);
      to_.Add(place != last && sum != 0, last, sum);
      sum = (place == last ? sum : 0) + addend_(second, j), last = place;
    }
    const bool is_shared = __all_sync(~0u, last == __shfl_sync(~0u, last, 0));
    const float total = SumOfWarp(sum);
    to_.Add(is_shared ? Lane() == 0 : sum != 0, last, is_shared ? total : sum);
  }

 private:
  static constexpr int kSign = Layout::kRowSide == kQuerySide ? 1 : -1;

  INLINE float OfRow(int second) const {
    float sums[] = {addend_(second, 0), addend_(second, 1)};
#pragma unroll
    for (int j = 2; j < kColumns; ++j) sums[j % 2] += addend_(second, j);
    return sums[0] + sums[1];
  }

  // A diagonal is counted here as a column less a row, within the warp. Those that are eight apart
  // are summed together, by the four lanes whose first pairs lie on them.
  INLINE void ByDiagonalOfWgmma(int first) const {
    constexpr int kEights = kColumns / 2, kCount = kEights + 2;
    const int row = Lane() / 4, pair = Lane() % 4, own = 2 * pair - row;
    float sums[2][kCount];  // The n-th has the diagonal 8 * (n - 2) and up to seven more.
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      float folded[kCount + 1] = {};
#pragma unroll
      for (int i = 0; i < kEights; ++i)
        folded[i + 1] += addend_(1, 2 * i + odd), folded[i + 2] = addend_(0, 2 * i + odd);
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        const float in_place = folded[n], moved = folded[n + 1];
        sums[odd][n] = own + odd < 0 ? moved : in_place;
      }
    }
    const int of_odd = 4 * (row ^ 1) + (pair - row % 2 & 3);
#pragma unroll
    for (int n = 0; n < kCount; ++n) sums[0][n] += __shfl_sync(~0u, sums[1][n], of_odd);
    constexpr int kHalf = CeilDiv(kCount, 2), kQuarter = CeilDiv(kHalf, 2);
    KeepHalf<kCount>(sums[0], row & 4, Lane() ^ 18);
    KeepHalf<kHalf>(sums[0], row & 2, 4 * (row ^ 2) + (pair + (row & 2 ? -1 : 1) & 3));
    const int skipped = (row & 4 ? kHalf : 0) + (row & 2 ? kQuarter : 0);
#pragma unroll
    for (int n = 0; n < kQuarter; ++n) {
      const int diagonal = 8 * (skipped + n - 2) + (own & 7);
      to_.Add(n + kQuarter < kHalf || !(row & 2), first + kSign * (diagonal - own), sums[0][n]);
    }
  }

  // Each lane takes in the diagonals of the lanes below it, which lie two further back for each.
  INLINE void ByDiagonalOfNeighbours(int first) const {
    constexpr int kBack = 7;
    float sums[kBack + kColumns] = {};
#pragma unroll
    for (int j = 0; j < kColumns; ++j)
      sums[kBack + j - 1] += addend_(1, j), sums[kBack + j] = addend_(0, j);
#pragma unroll
    for (int below = 1; below <= 2; ++below) {
#pragma unroll
      for (int n = kBack + 1 - 2 * below; n < kBack + kColumns; ++n)
        sums[n - 2 * below] += __shfl_down_sync(~0u, sums[n], 4 * below);
    }
#pragma unroll
    for (int n = 0; n < kBack + kColumns; ++n)
      to_.Add(Lane() % 16 < 4, first + kSign * (n - kBack), sums[n]);
  }

  const TermGradient to_;
  const Addend& addend_;
  const Place& place_;
};

// `ds(element)` is the gradient of the score_mod's result, and `modded(element)` that result. With
// kIsWeighted, the first has the only sum's weight in it already. All the warp's lanes call this.
template <int kColumns, bool kIsWeighted = false, int kSum = 0, typename Layout, typename DS,
          typename ModdedOf>
INLINE void AddToTermGradients(const ScoreParams& p, const LanePlace<Layout>& lane, const DS& ds,
                               const ModdedOf& modded) {
  if constexpr (kSum < mod::kSumCount) {
    constexpr TermSum kOwn = mod::kSums[kSum];
    const auto addend = [&](int second, int j) {
      const float x = ds(ElementOf(second, j));
      if (kIsWeighted) return x;
      return kOwn.is_finite || x != 0 ? x * modded(ElementOf(second, j)).weights[kSum] : 0;
    };
    const auto place = [&](int second, int j) { return modded(ElementOf(second, j)).places[kSum]; };
    const TermGradient to(p.mod_gradients[kOwn.term].Of(lane.row, lane.head),
                          modded(0).weight_factors[kSum]);
    const WarpSum<Layout, kColumns, decltype(addend), decltype(place)> sum(to, addend, place);
    constexpr bool kRowsAreQueries = Layout::kRowSide == kQuerySide;
    if constexpr (kOwn.kind == kByQuery || kOwn.kind == kByKey) {
      const int first = kOwn.kind == kByQuery ? lane.query : lane.key;
      (kOwn.kind == kByQuery) == kRowsAreQueries ? sum.ByRow(first) : sum.ByColumn(first);
    } else if constexpr (kOwn.kind == kByHead) {
      sum.ByHead((kRowsAreQueries ? lane.query : lane.key) / 16 + 8 * lane.head);
    } else if constexpr (kOwn.kind == kByDiagonal) {
      sum.ByDiagonal(lane.At(p.mod, 0, 0).diagonal());
    } else {
      sum.ByEntry();
    }
    AddToTermGradients<kColumns, kIsWeighted, kSum + 1>(p, lane, ds, modded);
  }
}

}  // namespace jax_fattn
