// The tokens of the other side that held ones see, going by lengths, spans and the band.
#pragma once

#include "xla_ffi/kernels/sm80/vectors.cuh"

namespace jax_fattn::portable {

INLINE int HeldLength(const Params& p) { return kHeld == kQuerySide ? p.q_len : p.kv_len; }
INLINE int PassingLength(const Params& p) { return kHeld == kQuerySide ? p.kv_len : p.q_len; }

struct Reach {
  Range seen;  // Both ends rise with the token, whether it is in a sequence or not.
  bool is_in_sequence;
  int shift;  // See ScoreParams::Shift.
};

INLINE Reach ReachOf(const Params& p, int row, int token) {
  if (p.sees_all) {
    return {
        {0, PassingLength(p)}, token < HeldLength(p), p.score.Shift({0, p.q_len}, {0, p.kv_len})};
  }
  const Sequences& all = p.sequences;
  const int index = all.IndexAt(row, token, kHeld);
  const Extent own = all.Get(row, index, kHeld), other = all.Get(row, index, 1 - kHeld);
  const int length = own.length, others = other.length, position = token - int(own.start);
  const int last = min(position, length - 1);
  const Range seen = kHeld == kQuerySide ? all.EdgesOf(row, length, others).KeysOf(last)
                                         : all.EdgesOf(row, others, length).QueriesOf(last);
  const auto within = [&](int x) { return int(other.start) + min(max(x, 0), others); };
  return {{within(seen.begin), within(length ? seen.end : 0)},
          position >= 0 && position < length,
          kHeld == kQuerySide ? p.score.Shift(own, other) : p.score.Shift(other, own)};
}

// Gives at least what the block's tokens see, and nothing past a length.
INLINE Range SeenByBlock(const Params& p, int row, int first, int tokens = kHeldTokens) {
  const Reach of_first = ReachOf(p, row, first);
  if (!p.sequences.spans.data && !of_first.is_in_sequence) return {0, 0};
  return {of_first.seen.begin, ReachOf(p, row, first + tokens - 1).seen.end};
}

INLINE Range UniformRange(Range x) { return {Uniform(x.begin), Uniform(x.end)}; }

class WarpReach {
 public:
  // `first` is the lane's first token.
  INLINE void Find(const Params& p, int row, int first) {
    some_ = {kLargestInt, 0}, all_ = {0, kLargestInt};
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const Reach reach = ReachOf(p, row, first + i / 2 * kSlabTokens + i % 2);
      const bool is_live = reach.is_in_sequence && reach.seen.end > reach.seen.begin;
      const Range own = is_live ? reach.seen : Range{kFar, 0};
      if (Lane() % 4 == 0) StoreInteger(At(i), own.begin), StoreInteger(At(i) + 4, own.end);
      shifts_[i / 2][i % 2] = reach.shift;
      some_ = {min(some_.begin, own.begin), max(some_.end, own.end)};
      all_ = {max(all_.begin, own.begin), min(all_.end, own.end)};
    }
    some_ = {__reduce_min_sync(~0u, some_.begin), __reduce_max_sync(~0u, some_.end)};
    all_ = {__reduce_max_sync(~0u, all_.begin), __reduce_min_sync(~0u, all_.end)};
    __syncwarp();
  }

  // These two judge the chunk from `column` on.
  INLINE bool Misses(int column) const {
    return column >= some_.end || column + kChunkTokens <= some_.begin;
  }
  INLINE bool Cuts(int column) const {
    return column < all_.begin || column + kChunkTokens > all_.end;
  }

  INLINE Range Seen(int slab, int second) const {
    uint32_t words[2];
    LoadWord(At(2 * slab + second), words);
    return {int(words[0]), int(words[1])};
  }
  INLINE bool IsLive(int slab, int second) const { return Seen(slab, second).end > 0; }
  INLINE int Shift(int slab, int second) const { return shifts_[slab][second]; }

 private:
  // Each quad has its rows' ranges in shared memory, which spares the main loop their registers.
  INLINE static uint32_t At(int row) {
    return FixedAddress() + kMemory.ranges + 8 * (row * (kThreads / 4) + threadIdx.x / 4);
  }

  Range some_, all_;
  int shifts_[kSlabs][2];
};

}  // namespace jax_fattn::portable
