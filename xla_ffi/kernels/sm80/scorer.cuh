// Goes from a chunk's dot products to its logits, the same in every pass: the score and the masks.
#pragma once

#include "xla_ffi/kernels/sm80/matrices.cuh"
#include "xla_ffi/kernels/sm80/reach.cuh"

namespace jax_fattn::portable {

struct Chunk {
  uint32_t stage;
  int number;  // It counts in its tile.
  int column;  // The lane's first.
  bool is_cut, asks_mask;

  INLINE bool is_partial() const { return is_cut || asks_mask; }
  // For code that is then compiled without the branches for a partial one.
  INLINE Chunk AsWhole() const { return {stage, number, column, false, false}; }
};

class Scorer {
 public:
  INLINE explicit Scorer(const Params& p) : p_(p), score_(p.score) {}

  // `first` is the block's first token.
  INLINE void SetTokens(int row, int first) {
    token_ = first + Warp() * kWarpTokens + FirstRowOfLane();
    reach_.Find(p_, row, token_), SetScale(row);
  }

  INLINE void SetScale(int row) { score_ = Score(p_.score, TracedScale(p_.score, row)); }

  // Call this after the tokens. It is counted over all rows.
  INLINE void SetHead(int head) {
    head_ = head;
    if (kHasSlopes) slope_ = __ldg(p_.score.slopes + head);
    if (kHasDropout) seeds_ = p_.dropout.seeds[head];
#pragma unroll
    for (int i = 0; i < 2 * kSlabs * kHasDropout; ++i)
      words_[i / 2][i % 2] = DropoutWord(seeds_, kHeld, Token(i / 2, i % 2));
  }

  INLINE int head() const { return head_; }
  INLINE int Token(int slab, int second) const { return token_ + slab * kSlabTokens + second; }
  INLINE const WarpReach& reach() const { return reach_; }
  INLINE const Score& score() const { return score_; }

  // The chunk of the tokens from `first` on.
  INLINE Chunk ChunkAt(int first, Step step, uint32_t stage, int number) const {
    return {stage, number, first + FirstColumnOfLane(), reach_.Cuts(first),
            kAsksMask && step.Has(Step::kPartial)};
  }

  // ALiBi's, from a row to the lane's first column.
  INLINE float Distance(const Chunk& chunk, int slab, int second) const {
    const int ahead = Token(slab, second) - chunk.column, shift = reach_.Shift(slab, second);
    return ahead + (kHoldsQueries ? shift : -shift);
  }

  INLINE LanePlace<DenseLayout<kHeld>> PlaceOf(const Chunk& chunk, int slab) const {
    const int own = Token(slab, 0);
    return {p_.heads.Quotient(head_), p_.heads.Remainder(head_), kHoldsQueries ? own : chunk.column,
            kHoldsQueries ? chunk.column : own};
  }

  // Only a forward asks which rows are `shown`. `modded` has room for each element's.
  INLINE void Finish(const Chunk& chunk, int slab, Logits& logits, Logits& derivatives,
                     ShownQueries* shown = nullptr, mod::Modded* modded = nullptr) const {
    FinishEach(chunk, slab, logits, shown, [&](int i, const Logit& logit, float) {
      derivatives[i] = logit.derivative;
      if (kHasScoreMod && modded) modded[i] = logit.modded;
    });
  }

  // Calls `visit(element, logit, distance)` before any is hidden.
  template <typename Visit>
  INLINE void FinishEach(const Chunk& chunk, int slab, Logits& logits, ShownQueries* shown,
                         const Visit& visit) const {
    const auto place = PlaceOf(chunk, slab);
    const LaneMatrices matrices(chunk.stage, slab, chunk.number);
    Logits bias = {};
    if (kHasBias) matrices.ReadBias(bias);
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const float distance = Distance(chunk, slab, second);
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j) {
        const int i = ElementOf(second, j);
        const Logit logit =
            score_.Of(logits[i], bias[i], slope_, distance - j, place.At(p_.score.mod, second, j));
        logits[i] = logit.value, visit(i, logit, distance - j);
      }
    }
    uint32_t visible[] = {~0u, ~0u};
    if (chunk.is_partial())
      FindVisible(chunk, slab, matrices, visible), HideOtherColumns(logits, visible);
    if (!kHasBias || !shown || !shown->MayGrow(visible)) return;
    shown->Look(visible, [&](auto look) {
#pragma unroll
      for (int i = 0; i < 2 * kLaneColumns; ++i) look(i, bias[i]);
    });
  }

  // The lanes find the words of a chunk's columns together.
  INLINE void FindDropoutWords(const Chunk& chunk, uint32_t (&of_columns)[kLaneColumns]) const {
    const int column = chunk.column - FirstColumnOfLane() + Lane();
    const uint32_t own = DropoutWord(seeds_, Side(1 - kHeld), column);
#pragma unroll
    for (int j = 0; j < kLaneColumns; ++j)
      of_columns[j] = __shfl_sync(~0u, own, FirstColumnOfLane() + j);
  }
  INLINE const auto& DropoutWordsOf(int slab) const { return words_[slab]; }

 private:
  INLINE void FindVisible(const Chunk& chunk, int slab, const LaneMatrices& matrices,
                          uint32_t (&visible)[2]) const {
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const auto [begin, end] = reach_.Seen(slab, second);
      visible[second] = BitsBelow(end - chunk.column) & ~BitsBelow(begin - chunk.column);
    }
    if (chunk.asks_mask) {
      const Mask& mask = p_.mask;
      if (mask.bits.data) matrices.KeepSetBits(visible);
      if (mask.ranges.data || mask.blocks.data) KeepAllowed(chunk.column, slab, visible);
      if (kHasMaskMod) PlaceOf(chunk, slab).KeepShown<kLaneColumns>(mask.mod, visible);
      if (p_.ids.data) matrices.KeepEqualIds(visible);
    }
  }

  INLINE void KeepAllowed(int column, int slab, uint32_t (&visible)[2]) const {
    const Mask& mask = p_.mask;
    MaskPlace at{0, 0, mask.ranges.IndexOf(head_), mask.blocks.IndexOf(head_)};
    const auto before = [](int keys) { return BitsBelow(keys); };
    if constexpr (kHoldsQueries) {
#pragma unroll
      for (int second = 0; second < 2; ++second) {
        at.query = Token(slab, second), at.key = column;
        visible[second] &= AllowedKeys<kLaneColumns>(mask, at, before);
      }
    } else {
      // Each lane asks for one of the chunk's queries, about all the slab's keys.
      at.query = column - FirstColumnOfLane() + Lane(), at.key = Token(slab, 0) - FirstRowOfLane();
      const uint32_t own = ~AllowedKeys<kSlabTokens>(mask, at, before);
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j) {
        const uint32_t hidden = __shfl_sync(~0u, own, FirstColumnOfLane() + j) >> FirstRowOfLane();
        visible[0] &= ~((hidden & 1) << j), visible[1] &= ~((hidden >> 1 & 1) << j);
      }
    }
  }

  const Params& p_;
  int token_, head_ = -1;
  WarpReach reach_;
  Score score_;
  float slope_ = 0;
  Seeds seeds_;
  uint32_t words_[kSlabs][2];
};

}  // namespace jax_fattn::portable
