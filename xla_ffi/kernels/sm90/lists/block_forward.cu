// The forward over lists of blocks. A warpgroup attends one block of keys from the queries that
// name it, and a second kernel merges each query's shares.
#include "xla_ffi/kernels/attention/merge.cuh"
#include "xla_ffi/kernels/sm90/lists/shares.cuh"

namespace jax_fattn::hopper::lists {
namespace {

constexpr int kValueWidth = kTiling.value_width(), kWords = ShareWords(kValueSize);
constexpr bool kHasFineShares = IS_SET(HAS_FINE_SHARES);
using Softmax = OnlineSoftmax<Element, kKeyTile, kValueWidth>;

struct Shared {
  Tiles<1, kKeyTile, kHeadSize> key;
  Tiles<1, kKeyTile, kValueSize> value;
  Tiles<kStages, kRows, kHeadSize> query;
  RunMemory run;
};
static_assert(kStages == 2);

INLINE void Attend(const Params& p, Shared& shared, const Run<kBlockForwardThreads>& run,
                   const Step& step, int stage) {
  const Score score = ScoreOfPair(p, run.pair);
  Softmax::Logits logits;
  StartDots<kHeadSize>(logits, shared.query[stage].From(0), shared.key[0].From(0));
  WgmmaWait<0>(logits);
  MakeLogits(score, logits), run.Hide(logits, -Infinity(), step);
  Softmax softmax;
  softmax.SetScales(score.scale(), score.scale());
  softmax.Restart();
  Softmax::NarrowP P;
  float factors[2];
  softmax.Exponentiate(logits, P, Trial(), factors, /*had_trial=*/false);
  if (kKeepsRemainders) softmax.SumRounded(P);
  Softmax::Sums out = {};
  WgmmaFence();
#pragma unroll
  for (int i = 0; i < kKeyTile / 16; ++i)
    Wgmma<Element, kByRows>(out, P[i], shared.value[0].From(0).Rows(i), i > 0);
  WgmmaCommit(), WgmmaWait<0>(out);
#pragma unroll
  for (int second = 0; second < 2; ++second) {
    const bool exists = step.Has(RowOfLane(second));
    const uint64_t share = run.ShareOf(step, RowOfLane(second));
    const Totals totals = softmax.Finish(second, score.scale(), kKeepsRemainders);
    const float own_step = StoreShare<kHasFineShares>(
        out, second, p.shares + share * kWords, exists, kWords, p.fine_shares + share * kWords);
    StoreIf(exists && Lane() % 4 == 0, static_cast<uint4*>(p.share_scalars) + share,
            {__float_as_uint(totals.reference), __float_as_uint(totals.exact),
             __float_as_uint(totals.rounded), __float_as_uint(own_step)});
  }
}

// What a share's weights are multiplied by, to be relative to exp(reference).
INLINE float FactorOfShare(const ForwardShare& share, float reference) {
  return share.exact == 0 ? 0 : RelativeTo({share.reference, 1, 1}, reference).exact;
}

}  // namespace

KERNEL(kBlockForwardThreads, BLOCKS) hopper_block_forward(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const Run<kBlockForwardThreads> run(p, shared.run);
  const auto gather = [&](const Step& step, int stage) {
    run.Gather(step, [&](int row, uint32_t vector, bool exists) {
      CopyWholeRow<kHeadSize>(shared.query[stage], row, p.query, vector, exists);
    });
  };
  Step step = run.After();
  if (step.count) gather(step, 0);
#pragma unroll 1
  for (int stage = 0, held = -1; step.count; stage ^= 1) {
    if (step.block != held)
      __syncthreads(), held = step.block, run.GatherKeys(step, shared.key[0], shared.value[0]);
    const Step next = run.After(step);
    CpAsyncWaitAll(), FenceProxyAsync(), __syncthreads();
    if (next.count) gather(next, stage ^ 1);
    Attend(p, shared, run, step, stage);
    step = next;
  }
}

KERNEL(kPassThreads, 4) hopper_block_merge(const __grid_constant__ Params p) {
  const Merger<kValueSize> own(p);
  Totals all{-Infinity(), 0, 0};
  own.ForEachShare<ForwardShare, /*kWithWords=*/false>(p, nullptr, [&](const auto& share, auto&) {
    if (share.exact != 0) all.reference = fmaxf(all.reference, share.reference);
  });
  Merged sum = {};
  if (kHasFineShares) {
    own.ForEachShare<ForwardShare>(p, p.fine_shares, [&](const auto& share, const auto& word) {
      AddShare(sum, word, FactorOfShare(share, all.reference) * share.step / kFineSteps);
    });
  }
  own.ForEachShare<ForwardShare>(p, p.shares, [&](const auto& share, const auto& word) {
    const float factor = FactorOfShare(share, all.reference);
    all.exact += factor * share.exact, all.rounded += factor * share.rounded;
    AddShare(sum, word, factor * share.step);
  });
  const float sink = p.sinks && own.exists ? p.sinks[own.pair * kGroup + own.head] : -Infinity();
  const float factor = FactorOf(all, sink);
  own.Store<kKeepsRemainders>(p, sum, factor, p.out);
  if (!own.exists || own.word > 0) return;
  const int64_t scalar = p.ScalarOf(own.pair, own.token) + int64_t{own.head} * p.q_len;
  StoreScalars<Element, kKeepsRemainders>(true, all, p.lse, p.remainders, scalar);
  if (kFindsMax) p.max_logits[scalar] = all.reference;
  if (p.lists.weights) p.normalizers[own.place] = {all.reference, factor};
}

// A thread has one entry.
KERNEL(kPassThreads, 4) hopper_block_weights(const __grid_constant__ Params p) {
  const int thread = blockIdx.x * kPassThreads + threadIdx.x, list = p.by_count.Quotient(thread);
  const int pair = p.tokens.Quotient(list), slot = p.by_count.Remainder(thread);
  if (pair >= p.pairs) return;
  const int own = p.tokens.Remainder(list) * p.count + slot;
  const int64_t entry = p.ListOf(p.first_pair + pair, p.first_token) * p.count + own;
  const auto* shares = static_cast<const ForwardShare*>(p.share_scalars) + p.ShareOf(pair, own);
  float weight = 0;
  if (p.lists.indices[entry] >= 0) {
#pragma unroll 8
    for (int head = 0; head < kGroup; ++head) {
      const Normalizer all = p.normalizers[list * kGroup + head];
      weight += FactorOfShare(shares[head], all.reference) * shares[head].exact * all.factor;
    }
  }
  p.lists.weights[entry] = weight;
}

}  // namespace jax_fattn::hopper::lists
