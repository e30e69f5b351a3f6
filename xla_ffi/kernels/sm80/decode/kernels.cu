// The portable decoding kernel. docs/internals/portable.md describes the design, and tiles.cuh
// names a variant's macros.
#include "xla_ffi/kernels/attention/dead_queries.cuh"
#include "xla_ffi/kernels/attention/softmax.cuh"
#include "xla_ffi/kernels/decoding/queue.cuh"
#include "xla_ffi/kernels/decoding/results.cuh"
#include "xla_ffi/kernels/decoding/scores.cuh"
#include "xla_ffi/kernels/sm80/decode/products.cuh"

namespace jax_fattn::portable::decode {

// A warp's part in one item.
class Attention {
  using Softmax = OnlineSoftmax<Element, kKeyTile, kMemory.own_value, kLaneVectors>;
  static constexpr bool kSumsRounded = kKeepsRemainders && !kIsExact;

 public:
  INLINE Attention(const Params& p, const Item& item)
      : p_(p),
        item_(item),
        key_factor_(CacheFactor(p, item, 0)),
        queries_(p, item, key_factor_),
        visibility_(p, item, 0),
        pairs_(p, item, 0),
        scores_(p, item) {
    if (Positions::kAreNeeded) positions_ = Positions(p, item, 0);
#pragma unroll
    for (int i = 0; i < 2 * kWidens; ++i)
      scores_.of[i].Undo(key_factor_ == 0 ? 1 : fabsf(key_factor_));
    softmax_.SetScales(scores_.of[0].scale(), scores_.of[1].scale()), softmax_.Restart();
  }

  INLINE void Add(const Tile& tile, int number) {
    const bool is_partial = kIsMasked || visibility_.Cuts(number * kKeyTile);
    uint32_t visible[] = {~0u, ~0u};
    if (is_partial)
      kIsMasked ? pairs_.ReadMask(visible) : visibility_.Read(number * kKeyTile, visible);
    Logits logits;
    queries_.Dot(tile, logits);
    if (kHasBias) pairs_.FindShown(visible, shown_);
    scores_.MakeLogits(p_, logits, pairs_, positions_, number * kKeyTile);
    pairs_.MoveTo(number + 1);
    if (is_partial) HideOtherColumns(logits, visible);
    NarrowP P;
    Trial trial;
    if (kFindsMax || !softmax_.TryToExponentiate(logits, P, trial)) {
      float factors[2];
      softmax_.Exponentiate(logits, P, trial, factors), Softmax::Rescale(out_.of, factors);
    }
    if (kSumsRounded) softmax_.SumRounded(P);
    out_.Add(P, tile);
  }

  INLINE void Store() {
    const float of_value = CacheFactor(p_, item_, 1);
    out_.PutInOrder();
#pragma unroll
    for (int second = 0; second < kLaneVectors; ++second) {
      const Destination to(p_, item_, 0, second);
      const Totals totals = softmax_.Finish(second, scores_.of[second].scale(), kSumsRounded);
      const float factor = to.StoreTotals(p_, shown_.Mask(second, totals), Sharer() == 0);
      to.Store<kSharers>(p_, Sharer() * kMemory.own_value, out_.of, factor * of_value);
    }
  }

 private:
  const Params& p_;
  const Item& item_;
  const float key_factor_;
  const Queries queries_;
  const Visibility visibility_;
  Pairs pairs_;
  Scores scores_;
  Positions positions_ = {};
  ShownQueries shown_;
  Softmax softmax_;
  Sums out_;
};

INLINE void Attend(const Params& p, const Item& item) {
  constexpr int kStages = kTiling.stages, kAhead = kStages - 1;
  Gatherer gatherer(p, item);
#pragma unroll 1
  for (int stage = 0; stage < kAhead; ++stage) gatherer.CopyNext(Tile(stage));
  Attention attention(p, item);
  const bool has_vectors = Uniform(VectorOfLane(0, 0)) < ReadAsWarp(item.vectors);
  const int tiles = ReadAsWarp(item.tiles);
#pragma unroll 1
  for (int tile = 0, stage = 0, spare = kAhead; tile < tiles; ++tile) {
    // A lone warp knows at once that the spare stage is free, so it keeps one more tile under way.
    constexpr bool kCopiesFirst = kThreads == 32 || kStages == 1;
    if (kCopiesFirst) __syncthreads(), gatherer.CopyNext(Tile(spare));
    CpAsyncWait<kCopiesFirst ? kAhead : kAhead - 1>(), __syncthreads();
    if (!kCopiesFirst) gatherer.CopyNext(Tile(spare));
    if (has_vectors) attention.Add(Tile(stage), tile);
    spare = stage, stage = stage == kAhead ? 0 : stage + 1;
  }
  if (has_vectors) attention.Store();
}

// Blocks never wait for each other, and all warps of one take the same tiles. So no input can make
// it hang.
extern "C" __global__ void __launch_bounds__(kThreads, kTiling.blocks)
    portable_decode(const __grid_constant__ Params p) {
  __shared__ Item item;
  __shared__ int index;
  if (p.sequences.spans.data || p.sequences.lengths[kQuerySide].data)
    ClearDeadQueries(p, blockIdx.x * (kThreads / 32) + threadIdx.x / 32,
                     gridDim.x * (kThreads / 32));
  ForEachItem(
      p,
      [&](WorkQueue* queue) {
        __syncthreads();
        if (threadIdx.x == 0) index = atomicAdd(&queue->next, 1);
        __syncthreads();
        return Uniform(index);
      },
      [&](const Item& found) {
        if (threadIdx.x == 0) item = found;
        __syncthreads();
        Attend(p, item);
      });
}

}  // namespace jax_fattn::portable::decode
