// The backward over lists of blocks. While the queries that name a block pass by, one warpgroup
// keeps its dvalue and another its dkey. dquery is added to memory, or merged from shares.
#include "xla_ffi/kernels/sm90/lists/query_sums.cuh"
#include "xla_ffi/kernels/sm90/lists/shares.cuh"

namespace jax_fattn::hopper::lists {
namespace {

constexpr int kHalves = kKeyTile / kRows, kWords = ShareWords(kHeadSize);
constexpr bool kAddsDQuery = IS_SET(ADDS_DQUERY);

struct Shared {
  Tiles<1, kKeyTile, kHeadSize> key;
  Tiles<1, kKeyTile, kValueSize> value;
  Tiles<kStages, kRows, kHeadSize> query;
  Tiles<kStages, kRows, kValueSize> dout;
  Tiles<1, kRows, kKeyTile> P, dS;
  QueryScalars scalars[kStages][kRows];
  RunMemory run;
};

template <bool kOwnsDKey>
class Gradients {
  static constexpr int kOwnWidth = kOwnsDKey ? kHeadWidth : kValueWidth;
  using Sums = float[kHalves][kOwnWidth / 2];

 public:
  INLINE Gradients(const Params& p, Shared& shared, const Run<kBlockBackwardThreads>& run)
      : p_(p), shared_(shared), run_(run), score_(ScoreOfPair(p, run.pair)) {}

  INLINE void TakeAllSteps() {
    Step step = run_.After();
    Gather(step, 0);
#pragma unroll 1
    while (step.count) {
      const Step first = step;
      run_.GatherKeys(first, shared_.key[0], shared_.value[0]);
      Sums sums = {};
#pragma unroll 1
      do {
        const Step next = run_.After(step);
        TakeStep(step, next, sums);
        step = next, stage_ = (stage_ + 1) % kStages;
      } while (step.count && step.block == first.block);
      AddToKeys(sums, first);
      Meet();
    }
  }

 private:
  INLINE static void Meet() { BarSync(0, kBlockBackwardThreads); }

  INLINE void Gather(const Step& step, int stage) const {
    if (!step.count) return;
    run_.Gather(step, [&](int row, uint32_t vector, bool exists) {
      CopyWholeRow<kHeadSize>(shared_.query[stage], row, p_.query, vector, exists);
      CopyWholeRow<kValueSize>(shared_.dout[stage], row, p_.dout, vector, exists);
    });
    if (const uint32_t row = threadIdx.x % 128; kOwnsDKey && row < kRows) {
      CpAsyncIf<16>(step.Has(row), SharedAddress(shared_.scalars, stage) + 16 * row,
                    p_.scalars + run_.VectorOf(step, row));
    }
  }

  INLINE void TakeStep(const Step& step, const Step& next, Sums& sums) const {
    CpAsyncWaitAll(), FenceProxyAsync(), Meet();
    if (kStages > 1) Gather(next, stage_ ^ 1);
    const auto P = shared_.P[0], dS = shared_.dS[0];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      Dots dots;
      if (kOwnsDKey) {
        StartDots<kValueSize>(dots, shared_.dout[stage_].From(0),
                              shared_.value[0].From(kRows * half));
      } else {
        StartDots<kHeadSize>(dots, shared_.query[stage_].From(0),
                             shared_.key[0].From(kRows * half));
      }
      const QueryScalars rows[] = {shared_.scalars[stage_][RowOfLane(0)],
                                   shared_.scalars[stage_][RowOfLane(1)]};
      WgmmaWait<0>(dots);
      const auto hide = [&](Dots& x, float hidden) { run_.Hide(x, hidden, step, 2 * half); };
      if (!kOwnsDKey) Probabilities(dots, score_, rows, hide).Put(P, dS, 4 * half);
      Meet();
      if (kOwnsDKey) PutDS(dots, score_, rows, hide, P, dS, 4 * half);
    }
    if (kOwnsDKey) Meet();
    WgmmaFence();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const SmemDescriptor vectors =
          kOwnsDKey ? shared_.query[stage_].From(0) : shared_.dout[stage_].From(0);
      MultiplyByKey(sums[half], (kOwnsDKey ? dS : P).From(0, half), vectors);
    }
    WgmmaCommit();
    if (!kOwnsDKey) Meet();
    WgmmaWait<0>(sums[0], sums[kHalves - 1]);
    if (kStages == 1) Meet(), Gather(next, 0);
    MakeDQuery(step);
  }

  INLINE void MakeDQuery(const Step& step) const {
#pragma unroll
    for (int panel = kOwnsDKey; panel < kHeadWidth / kPanelWidth; panel += 2) {
      float dquery[kPanelWidth / 2];
      WgmmaFence();
      MultiplyByQuery<CeilDiv(kBlockSize, 16) * 16>(dquery, shared_.dS[0].From(0),
                                                    shared_.key[0].From(0, panel), /*adds=*/false);
      WgmmaCommit(), WgmmaWait<0>(dquery);
#pragma unroll
      for (int second = 0; second < 2; ++second) {
        const int row = RowOfLane(second);
        if (!kAddsDQuery) {
          Share(dquery, second, panel, run_.ShareOf(step, row), step.Has(row));
        } else if (step.Has(row)) {
          AddToQuerySum(p_, dquery, second, panel, run_.VectorOf(step, row));
        }
      }
    }
  }

  INLINE void Share(const float (&dquery)[kPanelWidth / 2], int second, int panel, uint64_t share,
                    bool exists) const {
    uint4* const words = p_.shares + share * kWords + 8 * panel;
    const float step = StoreShare(dquery, second, words, exists, kWords - 8 * panel);
    StoreIf(exists && Lane() % 4 == 0,
            static_cast<BackwardShare*>(p_.share_scalars)[share].steps + panel, step);
  }

  // The runs before this one may have its first block too. No two add to any other at once.
  INLINE void AddToKeys(Sums& sums, const Step& first) const {
    const bool is_slot = kIsOrdered && first.first == 0;
    SumRows rows{is_slot ? p_.slots + int64_t{blockIdx.x} * (kBlockSize * kSumWidth)
                         : SumOf(p_, run_.pair, first.block * kBlockSize)};
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = kRows * half + RowOfLine(i);
        rows.numbers[i] = key < kBlockSize ? key : -1;
      }
#pragma unroll
      for (int feature = 0; feature < kOwnWidth; feature += kPanelWidth) {
        const auto& panel =
            reinterpret_cast<const float (&)[kPanelWidth / 2]>(sums[half][feature / 2]);
        Lines<kPanelWidth>(panel).AddTo(rows, feature + !kOwnsDKey * kHeadWidth, is_slot);
      }
    }
  }

  const Params& p_;
  Shared& shared_;
  const Run<kBlockBackwardThreads>& run_;
  const Score score_;
  int stage_ = 0;
};

}  // namespace

KERNEL(kBlockBackwardThreads, BLOCKS) hopper_block_backward(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const Run<kBlockBackwardThreads> run(p, shared.run);
  Uniform(threadIdx.x / 128) ? Gradients<true>(p, shared, run).TakeAllSteps()
                             : Gradients<false>(p, shared, run).TakeAllSteps();
}

KERNEL(kPassThreads, 4) hopper_block_merge(const __grid_constant__ Params p) {
  if (kAddsDQuery) return FinishQueries(p);
  const Merger<kHeadSize> own(p);
  Merged sum = {};
  own.ForEachShare<BackwardShare>(p, p.shares, [&](const auto& share, const auto& word) {
    const float* steps = share.steps;
    const bool is_odd = own.word & 8;
    AddShare(sum, word,
             own.word & 16 ? is_odd ? steps[3] : steps[2]
             : is_odd ? steps[1]
                           : steps[0]);
  });
  own.Store</*kWithRemainders=*/false>(p, sum, own.exists ? LastFactor(p, own.pair) : 0, p.dquery);
}

KERNEL(kPassThreads, 4) hopper_lists_sum_slots(const __grid_constant__ Params p) {
  if (kIsOrdered) SumSlots<kBlockSize>(p);
}

KERNEL(kPassThreads, 4) hopper_lists_finish_keys(const __grid_constant__ Params p) {
  FinishKeys(p);
}

}  // namespace jax_fattn::hopper::lists
