// A block makes dkey and dvalue for some keys. Two warps share each slab, so that each has the
// registers for twice as many keys, and one's exponentials run beside the other's products.
#pragma once

#include "xla_ffi/kernels/sm80/ds.cuh"
#include "xla_ffi/kernels/sm80/query_sum.cuh"
#include "xla_ffi/kernels/sm80/query_walk.cuh"

namespace jax_fattn::portable {

// A chunk's P times the score's derivative, on its way to the same lane of the other warp. With
// dropout, the lowest bit of each says that it is dropped.
class HandedP {
 public:
  INLINE explicit HandedP(int chunk) : chunk_(chunk) {}

  // All warps of the block come here for every chunk. So the last step's dS has been read too. For
  // the first warps only to arrive is no faster, and makes racecheck report hazards that are none.
  INLINE void HandOver() const { BarSync(1 + chunk_, kThreads * kSlices); }

  // This takes four elements, from `first` on.
  INLINE void Write(int slab, int first, const uint32_t (&words)[4]) const {
    StoreWord(At(slab, first), words);
  }

  // Calls `visit(element, P, is_kept)`.
  template <typename Visit>
  INLINE void Read(int slab, const Visit& visit) const {
    uint32_t words[kLaneColumns / 2][4];
#pragma unroll
    for (int i = 0; i < kLaneColumns / 2; ++i) LoadWord(At(slab, 4 * i), words[i]);
#pragma unroll
    for (int i = 0; i < 2 * kLaneColumns; ++i) {
      const uint32_t word = words[i / 4][i % 4];
      visit(i, __uint_as_float(word & ~int{kHasDropout}), !(word & kHasDropout));
    }
  }

 private:
  INLINE uint32_t At(int slab, int first) const {
    const int word = (chunk_ * kSlabs + slab) * (kLaneColumns / 2) + first / 4;
    return FixedAddress() + kMemory.P + 16 * (word * kCopyThreads + threadIdx.x % kCopyThreads);
  }

  const int chunk_;
};

// The first warp of the two makes P and dvalue. It also copies the tiles.
class ValueGradient {
 public:
  INLINE explicit ValueGradient(const Params& p) : p_(p), walk_(p), scorer_(p) {}

  INLINE void Run() {
    const Pair<true> held(FixedAddress());
    const int head = walk_.first_head(), first = walk_.at().first;
    held.CopyKeys(p_, head, first, {0, p_.kv_len});
    walk_.Run<true>(
        scorer_, [&] { keys_.Fetch(OfKeys<kHeadSize>(p_, p_.key, head), first, p_.kv_len); },
        [&] { ZeroDeadKeys(held), keys_.Take(held.head); },
        [&](const Chunk& chunk, const QueryTile& tile) {
          IsUsual(chunk, tile) ? Add<true>(chunk.AsWhole(), tile) : Add<false>(chunk, tile);
        },
        [](int number) { HandedP(number).HandOver(); }, Nothing());
    walk_.Store<kValueSize>(scorer_, dvalue_, p_.dvalue,
                            [&](int, int) { return KeptFactor(p_.dropout); });
  }

 private:
  // Padding may be NaN, and dquery is summed over all of the block's keys.
  INLINE void ZeroDeadKeys(const Pair<true>& held) const {
    const int first = Warp() * kWarpTokens + Lane() / 4;
#pragma unroll
    for (int i = 0; i < 2 * kSlabs * (kPass == kBackward); ++i) {
      if (scorer_.reach().IsLive(i / 2, i % 2)) continue;
      const uint32_t line = held.head.RowAddress(first + 8 * i);
#pragma unroll 1
      for (int word = Lane() % 4; word < 2 * held.head.kSteps; word += 4)
        StoreWord(line + 16 * word, {0, 0, 0, 0});
    }
    __syncwarp();
  }

  // Then nothing is hidden, and one fused product gives each exponent.
  INLINE static bool IsUsual(const Chunk& chunk, const QueryTile& tile) {
    if (kIsWide<Element> || chunk.is_partial()) return false;
    return __all_sync(~0u, fabsf(tile.scalars.Of(chunk.number * kChunkTokens + Lane(),
                                                 tile.scalars.kLse)) < kHugeLse);
  }

  template <bool kIsUsual>
  INLINE void Add(const Chunk& chunk, const QueryTile& tile) {
    Logits logits[kSlabs];
    keys_.Dot(tile.vectors.head, chunk.number, logits);
    float lses[kLaneColumns], remainders[kLaneColumns];
    tile.scalars.Read(tile.scalars.kLse, chunk.number, lses);
    tile.scalars.Read(tile.scalars.kLog2Remainder, chunk.number, remainders);
    uint32_t of_columns[kLaneColumns];
    if (kHasDropout) scorer_.FindDropoutWords(chunk, of_columns);
    const HandedP handed(chunk.number);
    const float scale = ScaleForExp2(scorer_.score().scale());
    NarrowP P[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      Logits derivatives;
      scorer_.Finish(chunk, slab, logits[slab], derivatives);
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 2 * kLaneColumns; ++i) {
        const int second = i / 2 % 2, j = i / 4 * 2 + i % 2;
        float& prob = logits[slab][i];
        prob = kIsUsual ? Exp2(fmaf(prob, scale, fmaf(lses[j], -kLog2E, remainders[j])))
                        : Probability(scorer_.score(), prob, lses[j], remainders[j]);
        words[i % 4] = __float_as_uint(kIsLinear || prob == 0 ? prob : prob * derivatives[i]);
        if (kHasDropout) {
          const bool is_kept =
              p_.dropout.Keeps(scorer_.DropoutWordsOf(slab)[second], of_columns[j]);
          words[i % 4] = (words[i % 4] & ~1) | !is_kept, prob = is_kept ? prob : 0;
        }
        if (i % 4 == 3) handed.Write(slab, i - 3, words);
      }
      Narrow(logits[slab], P[slab]);
    }
    handed.HandOver();
    dvalue_.Add(P, tile.vectors.value, chunk.number);
  }

  const Params& p_;
  const QueryWalk walk_;
  Scorer scorer_;
  Held<kHeadSize> keys_;
  Sums<kValueSize> dvalue_;
};

// The second makes dS and dkey, and in a backward pass its share of dquery.
class KeyGradient {
 public:
  INLINE explicit KeyGradient(const Params& p) : p_(p), walk_(p), scorer_(p) {}

  INLINE void Run() {
    const Pair<true> held(FixedAddress());
    const auto given = OfKeys<kValueSize>(p_, p_.value, walk_.first_head());
    walk_.Run<false>(
        scorer_, [&] { values_.Fetch(given, walk_.at().first, p_.kv_len); },
        [&] { values_.Take(held.value); },
        [&](const Chunk& chunk, const QueryTile& tile) { Add(chunk, tile); },
        [&](int number) { Skip(number); },
        [&](int head, int first) {
          if constexpr (kPass == kBackward) AddToQuerySum(p_, head, first);
        });
    walk_.Store<kHeadSize>(scorer_, dkey_, p_.dkey, [&](int slab, int second) {
      return headroom_[slab].Undo(second, scorer_.score().dot_scale());
    });
  }

 private:
  INLINE static void Skip(int number) {
    HandedP(number).HandOver();
#pragma unroll
    for (int slab = 0; slab < kSlabs * (kPass == kBackward); ++slab)
      SharedDS(number).Write(slab, {});
  }

  INLINE void Add(const Chunk& chunk, const QueryTile& tile) {
    Logits dP[kSlabs];
    values_.Dot(tile.vectors.value, chunk.number, dP);
    float deltas[kLaneColumns];
    tile.scalars.Read(tile.scalars.kDelta, chunk.number, deltas);
    const HandedP handed(chunk.number);
    handed.HandOver();
    // What is hidden may have overflowed, and zero times that is NaN.
    if (chunk.is_partial()) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        handed.Read(slab,
                    [&](int i, float prob, bool) { dP[slab][i] = prob == 0 ? 0 : dP[slab][i]; });
    }
    NarrowP dS[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      Logits ds;
      handed.Read(slab, [&](int i, float prob, bool is_kept) {
        ds[i] = prob * LessDelta(p_.dropout, is_kept, dP[slab][i], deltas[i / 4 * 2 + i % 2]);
      });
      headroom_[slab].Fit(ds, dkey_.of[slab]);
      Narrow(ds, dS[slab]);
      if constexpr (kPass == kBackward)
        headroom_[slab].IsUsed() ? ShareWhole(chunk, slab, ds)
                                 : SharedDS(chunk.number).Write(slab, dS[slab]);
    }
    dkey_.Add(dS, tile.vectors.head, chunk.number);
  }

  // A key's headroom would not suit a sum over the keys.
  INLINE void ShareWhole(const Chunk& chunk, int slab, Logits& dS) const {
#pragma unroll
    for (int i = 0; i < 2 * kLaneColumns; ++i) dS[i] *= headroom_[slab].Undo(i / 2 % 2, 1);
    AddHugeElements(p_, scorer_.head(), chunk.column / kChunkTokens, slab, dS);
    NarrowP narrow;
    Narrow(dS, narrow), SharedDS(chunk.number).Write(slab, narrow);
  }

  const Params& p_;
  const QueryWalk walk_;
  Scorer scorer_;
  Held<kValueSize, true> values_;
  Headroom headroom_[kSlabs];
  Sums<kHeadSize> dkey_;
};

INLINE void MakeKeyGradients(const Params& p) {
  Uniform(threadIdx.x) < kCopyThreads ? ValueGradient(p).Run() : KeyGradient(p).Run();
}

}  // namespace jax_fattn::portable
