// Which tiles a block visits, and the pipeline that brings them to shared memory.
#pragma once

#include "xla_ffi/kernels/attention/mask.cuh"
#include "xla_ffi/kernels/common/order.cuh"
#include "xla_ffi/kernels/sm80/vectors.cuh"

namespace jax_fattn::portable {

static_assert(kStripTokens % kWarpTokens == 0, "a warp's tokens lie in one strip");
static_assert(kPass == kDBias || !kHasMask || kStripTokens % kTile == 0, "a tile lies in one cell");

// So many tiles in a row have the same cells, and so are judged together.
inline constexpr int kRunTiles = kHasMask && kPass != kDBias ? kStripTokens / kTile : 1;

struct Step {
  // What the cells say of its tile: the first two for the warp, and the last for any of the block.
  enum Coverage { kSome = 1, kPartial = 2, kPartialInBlock = 4 };

  int index;  // It is negative after the last.
  int coverage;

  INLINE bool Has(Coverage bit) const { return kHasMask ? coverage & bit : bit == kSome; }
};

struct Verdict {
  bool is_wanted;  // It is wanted by the block.
  Step step;       // Only the pass for dbias names its steps by other numbers than their own.
};

// Judges the tile from `passing` on, for the block whose tokens start at `held`.
INLINE Verdict JudgeByCells(const Params& p, int head, int held, int passing, int index = 0) {
  if (!kHasMask) return {true, {index, Step::kSome}};
  const Mask& mask = p.mask;
  const int matrix = mask.cells.IndexOf(head);
  const auto over_tile = [&](int token) {
    CellWord all{0, 1};
#pragma unroll
    for (int other = passing; other < passing + kTile; other += kStripTokens) {
      const int query = kHeld == kQuerySide ? token : other;
      const int key = min(kHeld == kQuerySide ? other : token, p.kv_len - 1);
      const auto [some, full] =
          CellOf(mask.cells.Line(matrix, query >> kStripShift), key >> mask.cell_shift);
      all.some |= some, all.full &= full;
    }
    return all;
  };
  const int own_strip = (held + int(threadIdx.x % kCopyThreads / 32) * kWarpTokens) & -kStripTokens;
  Verdict verdict{false, {index, 0}};
#pragma unroll
  for (int i = 0; i < CeilDiv(kHeldTokens, kStripTokens) + (kHeldTokens % kStripTokens > 0); ++i) {
    const int strip = min(held + i * kStripTokens, held + kHeldTokens - 1) & -kStripTokens;
    const auto [some, full] = over_tile(strip);
    const int is_partial = some & ~full;
    verdict.is_wanted |= some, verdict.step.coverage |= is_partial * Step::kPartialInBlock;
    if (strip == own_strip)
      verdict.step.coverage |= some * Step::kSome | is_partial * Step::kPartial;
  }
  return verdict;
}

// Each of them stands for a run of so many steps.
struct Candidates : Range {
  int run = 1;
};

// Visits the steps of those candidates that `judge` wants. The lanes judge 32 at a time.
template <typename Judge>
class Walk {
  static constexpr bool kJudges = kHasMask || kPass == kDBias;

 public:
  INLINE Walk(Candidates all, const Judge& judge)
      : judge_(judge), next_(all.begin), end_(all.end), run_(all.run) {}

  INLINE Step Next() {
    if (!kJudges) return {next_ < end_ ? next_++ : -1, Step::kSome};
    if (kPass != kDBias && left_ > 0) return --left_, ++step_.index, step_;
    return left_ = run_ - 1, step_ = NextWanted();
  }

 private:
  INLINE Step NextWanted() {
    for (; !wanted_ && next_ < end_; next_ += 32) {
      const Verdict verdict = judge_(min(next_ + Lane(), end_ - 1));
      wanted_ = __ballot_sync(~0u, verdict.is_wanted) & BitsBelow(end_ - next_);
      own_ = verdict.step;
    }
    if (!wanted_) return {-1, 0};
    const int lane = __ffs(wanted_) - 1;
    wanted_ &= wanted_ - 1;
    const int coverage = kHasMask ? __shfl_sync(~0u, own_.coverage, lane) : 0;
    return {kPass == kDBias ? __shfl_sync(~0u, own_.index, lane) : (next_ - 32 + lane) * run_,
            coverage};
  }

  const Judge& judge_;
  int next_;
  const int end_, run_;
  int left_ = 0;
  uint32_t wanted_ = 0;
  Step own_ = {}, step_ = {};
};

// The share of one of the blocks that split `count` candidates.
INLINE Range ShareOf(const Params& p, int count, int split) {
  const int most = p.splits.RoundedUp(count);
  return {split * most, min((split + 1) * most, count)};
}

INLINE void RoundHeld() {
  if (kPass == kForward) Pair<true>(FixedAddress()).head.Round();
  if (kPass != kForward && kPass != kDBias) Pair<true>(FixedAddress()).Round();
}

INLINE void RoundStage(uint32_t stage) {
  if (kPass == kDBias) Pair<true>(stage).Round();
  Pair<false>(kPass == kDBias ? Pair<true>(stage).value.End() : stage).Round();
}

// Warps with different code may meet here.
INLINE void SyncBlock() { BarSync(0, kThreads * kSlices); }

struct Nothing {
  template <typename... Arguments>
  INLINE void operator()(const Arguments&...) const {}
};

// `prepare` runs while the first tiles are on their way, and `start` once they have arrived, with
// the copies that were begun earlier. `load` and `compute` get a stage's address. In a backward
// pass, `finish` gets each step once all warps have computed it.
template <bool kCopies = true, typename Judge, typename Prepare, typename Start, typename Load,
          typename Compute, typename Finish = Nothing>
INLINE void RunSteps(Candidates candidates, const Judge& judge, const Prepare& prepare,
                     const Start& start, const Load& load, const Compute& compute,
                     const Finish& finish = {}) {
  constexpr bool kPrefetches = kTiling.stages > 1;
  Walk<Judge> walk(candidates, judge);
  const auto address = [](int stage) {
    return FixedAddress() + kMemory.fixed + stage * kMemory.stage;
  };
  const auto begin = [&](Step step, int stage) {
    if (kCopies && step.index >= 0) load(step, address(stage));
    if (kCopies) CpAsyncCommit();
  };
  const auto await = [&](int stage) {
    if (kCopies) CpAsyncWait(), RoundStage(address(stage));
    SyncBlock();
  };

  Step step = walk.Next();
  begin(step, 0), prepare();
  if (kCopies) CpAsyncWait(), RoundHeld();
  await(0), start();
#pragma unroll 1
  for (int stage = 0; step.index >= 0;) {
    const Step next = walk.Next();
    if (kPrefetches) begin(next, stage ^ 1);
    if (HoldsKeys(kPass) || step.Has(Step::kSome)) compute(step, address(stage));
    if (kPass != kBackward && next.index < 0) break;
    stage ^= kPrefetches;
    kPrefetches ? await(stage) : (SyncBlock(), begin(next, 0));
    finish(step);
    if (!kPrefetches) await(0);
    step = next;
  }
}

// A block's tokens, and the head or key/value head that they are of, counted over all rows.
struct Place {
  int head, first, split;

  INLINE static Place OfBlock(const Params& p) {
    const int item = p.splits.Quotient(blockIdx.x), late = item - p.early_items;
    const int tile = late < 0 ? p.held_tiles.Remainder(item) : p.last_heads.Quotient(late);
    const int index = p.held_tiles.Quotient(min(item, p.early_items)) +
                      (late < 0 ? 0 : p.last_heads.Remainder(late));
    const int heads = kHeld == kQuerySide ? p.heads.value : p.kv_heads;
    // Under a causal mask, the long ones come first.
    return {kHasBias && p.goes_by_rows ? int(HeadByRows(index, p.rows, heads)) : index,
            int(kHeld == kQuerySide ? p.held_tiles.value - 1 - tile : tile) * kHeldTokens,
            p.splits.Remainder(blockIdx.x)};
  }
};

// The runs of tiles that a range of tokens touches.
INLINE Range RunsOf(Range tokens) {
  constexpr uint32_t kRun = kRunTiles * kTile;
  const int begin = tokens.begin / kRun;
  return {begin, tokens.end > tokens.begin ? int(CeilDiv<uint32_t>(tokens.end, kRun)) : begin};
}

}  // namespace jax_fattn::portable
