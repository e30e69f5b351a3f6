// The products of a pass of tangents by wgmma, with the names of sm80/tangents/mma_products.cuh.
// A warpgroup's fragments and results lie in its warps' registers just as those of mma.sync do.
#pragma once

#include "xla_ffi/kernels/sm80/products.cuh"
#include "xla_ffi/kernels/sm80/tangents/variant.cuh"
#include "xla_ffi/kernels/sm90/tile.cuh"

namespace jax_fattn::portable {

static_assert(kSlabs == 1 && (kTiling.warps == 4 || kTiling.warps == 8));
inline constexpr int kTeamTokens = 4 * kWarpTokens;

// They lack the first kSkipped steps of each vector.
template <int kSize, bool kOfHeld, int kSkipped>
class Panels {
  static constexpr int kTokens = kOfHeld ? kHeldTokens : kTile;
  static constexpr int kWords = 2 * (StepsOf(kSize, 2) - kSkipped);

 public:
  INLINE explicit Panels(uint32_t address) : tile_(address) {}

  INLINE SmemDescriptor From(int line) const { return tile_.From(line); }

  // As Vectors::Copy. Eight lanes take a line, and keep their place in the swizzle.
  INLINE void Copy(const InRow<const char, kSize>& from, int first, Range wanted) const {
    const uint32_t own_word = threadIdx.x % 8, own_line = threadIdx.x / 8;
    const int own_token = first + TokenOf(own_line);
    const uint32_t count = max(wanted.end - wanted.begin, 0), place = own_token - wanted.begin;
    const uint32_t to = tile_.WordAddress(own_line, own_word);
    const char* const source = from.At(own_token) + kSkipped * kStepBytes + 16 * own_word;
#pragma unroll
    for (int line = 0; line < kTokens; line += kThreads / 8) {
      const char* const of_line = source + uint64_t{TokenOf(line)} * uint32_t(from.stride);
#pragma unroll
      for (int word = 0; word < kWords; word += 8) {
        constexpr int kGiven = kSize / 8 - 2 * kSkipped;
        CpAsyncIf<16>(
            place + TokenOf(line) < count && (word + 8 <= kGiven || word + int(own_word) < kGiven),
            to + line * kRowBytes + word / 8 * tile_.kPanelBytes, of_line + 16 * word);
      }
    }
  }

 private:
  // It undoes LineOf.
  static constexpr uint32_t TokenOf(uint32_t line) {
    return kOfHeld ? (line & ~15) | (line & 7) << 1 | (line >> 3 & 1) : LineOf<kAsColumns>(line);
  }

  Tile<kTokens, 8 * kWords> tile_;
};

template <Vector kVector, bool kOfHeld>
using Stored = Panels<kSizeOf<kVector>, kOfHeld, kOfHeld * kStepsInRegisters<kVector>>;

template <int kCount, int kEach>
INLINE auto& AsOne(float (&results)[kCount][kEach]) {
  return reinterpret_cast<float (&)[kCount * kEach]>(results);
}

template <Vector kVector, int kFetched = kStepsInRegisters<kVector>>
class OwnVectors : public HeldVectors<kSizeOf<kVector>, kFetched, kFetched> {
 public:
  INLINE void Take(const Stored<kVector, true>&) {}

  INLINE void Release() const {
#pragma unroll
    for (int step = 0; step < kFetched * kIsHeld<kVector>; ++step)
      UseAfterLoop(this->fragments_[0][step]);
  }

  template <bool kAdds = false>
  INLINE void Dot(const Stored<kVector, false>& passing, int chunk, Parts& dots) const {
    const Stored<kVector, true> all(FixedAddress() + kStartOf<kVector, true>);
    const SmemDescriptor own = all.From(Warp() / 4 * kTeamTokens),
                         other = passing.From(chunk * kChunkTokens);
#pragma unroll
    for (int step = 0; step < this->kSteps; ++step) {
      const bool adds = kAdds || step > 0;
      if (step < kFetched) {
        Wgmma<Element, kByColumns>(AsOne(dots), this->fragments_[0][step], other.Columns(step),
                                   adds);
      } else {
        Wgmma<Element, kByColumns>(AsOne(dots), own.Columns(step - kFetched), other.Columns(step),
                                   adds);
      }
    }
  }
};

template <int kSize>
class OwnSums : public Sums<kSize> {
 public:
  INLINE void Add(const NarrowParts& weights, const Panels<kSize, false, 0>& passing, int chunk) {
    const SmemDescriptor vectors = passing.From(chunk * kChunkTokens);
#pragma unroll
    for (int step = 0; step < 2 * kParts; ++step)
      WgmmaByRows<Element>(this->of[0], weights[step / 2][step % 2], vectors, step);
  }
};

INLINE void PublishCopies() { FenceProxyAsync(); }
INLINE void OpenProducts() { WgmmaFence(); }
INLINE void CloseProducts() { WgmmaCommit(); }

INLINE void AwaitProducts() { WgmmaWait<0>(); }

// Call it on each result that has been awaited.
template <bool kIsResult, typename Result>
INLINE void Keep(Result& result) {
  if constexpr (kIsResult) Pin(AsOne(result));
}

}  // namespace jax_fattn::portable
