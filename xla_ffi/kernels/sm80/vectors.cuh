// Vectors in shared memory, a row for each token, and their way there.
#pragma once

#include "xla_ffi/kernels/common/mma.cuh"
#include "xla_ffi/kernels/sm80/slices.cuh"

namespace jax_fattn::portable {

// One head's vectors in one row of the batch.
template <typename Byte, int kSize, typename T = Element>
struct InRow {
  static constexpr int kBytes = kSize * kBytesOf<T>;

  INLINE InRow(Byte* all, int row, int tokens, int heads, int head)
      : first(all + (int64_t{row} * tokens * heads + head) * kBytes), stride(heads * kBytes) {}

  INLINE Byte* At(int token) const { return first + int64_t{token} * stride; }
  INLINE Byte* SliceAt(int token) const { return At(token) + FirstFeature<kSize>() * kBytesOf<T>; }
  INLINE static int SliceBytes() { return FeaturesOf<kSize>() * kBytesOf<T>; }

  INLINE InRow OfLaterHead(int heads) const {
    InRow later = *this;
    return later.first += heads * kBytes, later;
  }

  // For a main loop, in which ptxas would else work out the head's address again for every tile.
  INLINE InRow AsUniform() const {
    InRow same = *this;
    const uint64_t address = reinterpret_cast<uint64_t>(first);
    const uint32_t low = Uniform(address), high = Uniform(address >> 32);
    return same.first = reinterpret_cast<Byte*>(uint64_t{high} << 32 | low), same;
  }

  Byte* first;
  int stride;
};

// A row's gradients come split by split.
#if IS_SPLIT
template <int kSize>
using GradientsInRow = InRow<char, kSize, Float32>;
#else
template <int kSize>
using GradientsInRow = InRow<char, kSize>;
#endif

template <int kSize, typename Byte>
INLINE InRow<Byte, kSize> OfQueries(const Params& p, Byte* all, int head) {
  return {all, p.heads.Quotient(head), p.q_len, int(p.heads.value), p.heads.Remainder(head)};
}

template <int kSize>
INLINE InRow<const char, kSize> OfKeys(const Params& p, const char* all, int head) {
  return {all, p.heads.Quotient(head), p.kv_len, p.kv_heads,
          p.group.Quotient(p.heads.Remainder(head))};
}

// How tokens are shuffled: for a product's rows or its columns, or not at all.
enum Order { kAsRows, kAsColumns, kAsGiven };

template <Order kOrder>
constexpr uint32_t LineOf(uint32_t token) {
  if (kOrder == kAsRows) return (token & ~15) | (token >> 1 & 7) | (token & 1) << 3;
  return kOrder == kAsGiven ? token : (token & ~30) | (token >> 2 & 6) | (token & 6) << 2;
}

// Lines of kWords times 16 bytes are shared out so that a few lanes have each.
template <int kLines, int kWords, Order kOrder>
struct Words {
  static constexpr int kLanes = kWords > 4 ? 8 : kWords > 2 ? 4 : 2;
  static constexpr int kAtOnce = kCopyThreads / kLanes;

  INLINE static uint32_t FirstLine() { return threadIdx.x / kLanes; }
  INLINE static uint32_t FirstWord() { return threadIdx.x % kLanes; }

  // Calls `visit(address, line, word)` for the thread's words. The last two count from its first.
  template <typename Visit>
  INLINE static void ForOwn(uint32_t shared, int pitch, const Visit& visit) {
    // If each turn takes a power of two of the lines, their places differ by constants.
    constexpr bool kIsRegular = (kAtOnce & (kAtOnce - 1)) == 0;
    uint32_t first = shared + 16 * FirstWord() + kIsRegular * LineOf<kOrder>(FirstLine()) * pitch;
    asm volatile("" : "+r"(first));
#pragma unroll
    for (int line = 0; line < kLines; line += kAtOnce) {
      if (line + kAtOnce > kLines && FirstLine() + line >= kLines) break;
      const uint32_t place = LineOf<kOrder>(kIsRegular ? line : FirstLine() + line);
#pragma unroll
      for (int word = 0; word < kWords; word += kLanes) {
        if (word + kLanes <= kWords || FirstWord() + word < kWords)
          visit(first + place * pitch + 16 * word, line, word);
      }
    }
  }
};

// Those outside `lines`, and any words past the first `words`, become zeros.
template <int kLines, int kWords, Order kOrder>
INLINE void CopyLines(uint32_t shared, int pitch, const char* source, uint32_t stride, Range lines,
                      int words) {
  using Own = Words<kLines, kWords, kOrder>;
  const uint32_t count = max(lines.end - lines.begin, 0), place = Own::FirstLine() - lines.begin;
  source += 16 * Own::FirstWord() + uint64_t{Own::FirstLine()} * stride;
  asm volatile("" : "+l"(source));  // Or the compiler would add the terms for every line.
  Own::ForOwn(shared, pitch, [&](uint32_t to, uint32_t line, int word) {
    CpAsyncIf<16>(place + line < count && int(Own::FirstWord()) + word < words, to,
                  source + uint64_t{line} * stride + 16 * word);
  });
}

// Then vectors are rounded once, where they lie, rather than by every warp that reads them.
inline constexpr bool kRoundsInPlace = kIsWide<Element> && !kIsExact && kPass <= kDBias;

// It lacks the first kSkipped steps of each vector.
template <int kSize, bool kIsHeld, int kSkipped = 0>
class Vectors {
 public:
  static constexpr int kTokens = kIsHeld ? kHeldTokens : kTile;
  static constexpr int kPitch = PitchOf(kWidthOf<kSize>, kBytesOf<Element>, kSkipped);
  static constexpr int kBytes = kTokens * kPitch, kSteps = kPitch / kStepBytes;

  INLINE explicit Vectors(uint32_t address) : address_(address) {}

  INLINE uint32_t RowAddress(int row) const { return address_ + row * kPitch; }
  INLINE uint32_t End() const { return address_ + kBytes; }

  // The tokens from `first` on. Those outside `wanted` may be NaN, and become zeros.
  INLINE void Copy(const InRow<const char, kSize>& from, int first, Range wanted) const {
    if constexpr (kSteps > 0) {
      CopyLines<kTokens, 2 * kSteps, kOrder>(
          address_, kPitch, from.SliceAt(first) + kSkipped * kStepBytes, from.stride,
          {wanted.begin - first, wanted.end - first}, from.SliceBytes() / 16 - 2 * kSkipped);
    }
  }

  // Once the thread's own copies have arrived.
  INLINE void Round() const {
    if constexpr (kRoundsInPlace && kSteps > 0) {
      using Own = Words<kTokens, 2 * kSteps, kOrder>;
      const auto round = [](uint32_t at, uint32_t (&words)[4]) {
#pragma unroll
        for (uint32_t& word : words) word = NearestTf32(word);
        StoreWord(at, words);
      };
      // The loads come first where they fit the registers, or each would wait for a store.
      constexpr int kPerLine = CeilDiv(2 * kSteps, Own::kLanes);
      constexpr int kCount = CeilDiv(kTokens, Own::kAtOnce) * kPerLine;
      constexpr bool kLoadsFirst = kCount <= 12;
      uint32_t words[kCount][4];
      const auto own = [&](int line, int word) -> auto& {
        return words[line / Own::kAtOnce * kPerLine + word / Own::kLanes];
      };
      if (kLoadsFirst)
        Own::ForOwn(address_, kPitch, [&](uint32_t at, auto... i) { LoadWord(at, own(i...)); });
      Own::ForOwn(address_, kPitch, [&](uint32_t at, auto... i) {
        if (!kLoadsFirst) LoadWord(at, own(i...));
        round(at, own(i...));
      });
    }
  }

 private:
  static constexpr Order kOrder = kIsHeld ? kAsRows : kAsColumns;

  uint32_t address_;
};

template <int kSize, bool kIsHeld, bool kOfValue>
using VectorsOf = Vectors<kSize, kIsHeld, kIsHeld ? kTiling.fetched_steps(kPass, kOfValue) : 0>;

// A tile of vectors of both sizes: keys and values, or queries and the output's cotangents.
template <bool kIsHeld>
struct Pair {
  INLINE explicit Pair(uint32_t address) : head(address), value(head.End()) {}

  INLINE void CopyKeys(const Params& p, int of_head, int first, Range wanted) const {
    head.Copy(OfKeys<kHeadSize>(p, p.key, of_head), first, wanted);
    value.Copy(OfKeys<kValueSize>(p, p.value, of_head), first, wanted);
  }

  INLINE void CopyQueries(const Params& p, int of_head, int first, Range wanted) const {
    head.Copy(OfQueries<kHeadSize>(p, p.query, of_head), first, wanted);
    value.Copy(OfQueries<kValueSize>(p, p.dout, of_head), first, wanted);
  }

  INLINE void Round() const { head.Round(), value.Round(); }

  VectorsOf<kHeadSize, kIsHeld, false> head;
  VectorsOf<kValueSize, kIsHeld, true> value;
};

}  // namespace jax_fattn::portable
