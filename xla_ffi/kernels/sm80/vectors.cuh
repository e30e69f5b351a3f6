// Vectors in shared memory, a row for each token, and their way there.
#pragma once

#include "xla_ffi/kernels/common/mma.cuh"
#include "xla_ffi/kernels/sm80/variant.cuh"

namespace jax_fattn::portable {

// One head's vectors in one row of the batch.
template <typename Byte, int kSize, typename T = Element>
struct InRow {
  static constexpr int kBytes = kSize * kBytesOf<T>;

  INLINE InRow(Byte* all, int row, int tokens, int heads, int head)
      : first(all + (int64_t{row} * tokens * heads + head) * kBytes), stride(heads * kBytes) {}

  INLINE Byte* At(int token) const { return first + int64_t{token} * stride; }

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

// Calls `visit(address, line, word)` for the thread's share of lines of kWords times 16 bytes.
template <int kLines, int kWords, Order kOrder, typename Visit>
INLINE void ForOwnWords(uint32_t shared, int pitch, const Visit& visit) {
  // If each turn takes a power of two of the lines, their places differ by constants.
  constexpr int kAtOnce = kThreads / kWords;
  constexpr bool kIsRegular = kThreads % kWords == 0 && (kAtOnce & (kAtOnce - 1)) == 0;
#pragma unroll
  for (int round = 0; round < CeilDiv(kLines * kWords, kThreads); ++round) {
    const uint32_t index = threadIdx.x + (kIsRegular ? 0 : round * kThreads);
    const uint32_t word = index % kWords, line = index / kWords;
    const uint32_t later = kIsRegular ? round * kAtOnce : 0;
    if ((round + 1) * kThreads > kLines * kWords && line + later >= kLines) break;
    visit(shared + LineOf<kOrder>(line) * pitch + 16 * word + LineOf<kOrder>(later) * pitch,
          line + later, word);
  }
}

// Those outside `lines`, and any words past the first `words`, become zeros.
template <int kLines, int kWords, Order kOrder>
INLINE void CopyLines(uint32_t shared, int pitch, const char* source, uint32_t stride, Range lines,
                      int words) {
  const uint32_t count = max(lines.end - lines.begin, 0);
  ForOwnWords<kLines, kWords, kOrder>(shared, pitch, [&](uint32_t to, uint32_t line, int word) {
    CpAsyncIf<16>(line - lines.begin < count && word < words, to,
                  source + 16 * word + uint64_t{line} * stride);
  });
}

// Then vectors are rounded once, where they lie, rather than by every warp that reads them.
inline constexpr bool kRoundsInPlace = kIsWide<Element> && !kIsExact && !IsShort(kPass);

template <int kSize, bool kIsHeld>
class Vectors {
 public:
  static constexpr int kTokens = kIsHeld ? kHeldTokens : kTile;
  static constexpr int kPitch = PitchOf(kSize, kBytesOf<Element>), kBytes = kTokens * kPitch;
  static constexpr int kSteps = kPitch / 32;  // The steps of a product along a vector.

  INLINE explicit Vectors(uint32_t address) : address_(address) {}

  INLINE uint32_t RowAddress(int row) const { return address_ + row * kPitch; }
  INLINE uint32_t End() const { return address_ + kBytes; }

  // The tokens from `first` on. Those outside `wanted` may be NaN, and become zeros.
  INLINE void Copy(const InRow<const char, kSize>& from, int first, Range wanted) const {
    CopyLines<kTokens, 2 * kSteps, kOrder>(address_, kPitch, from.At(first), from.stride,
                                           {wanted.begin - first, wanted.end - first},
                                           kSize * kBytesOf<Element> / 16);
  }

  // Once the thread's own copies have arrived.
  INLINE void Round() const {
    if (!kRoundsInPlace) return;
    uint32_t words[CeilDiv(kTokens * 2 * kSteps, kThreads)][4], (*next)[4] = words;
    ForOwnWords<kTokens, 2 * kSteps, kOrder>(address_, kPitch,
                                             [&](uint32_t at, int, int) { LoadWord(at, *next++); });
    next = words;
    ForOwnWords<kTokens, 2 * kSteps, kOrder>(address_, kPitch, [&](uint32_t at, int, int) {
#pragma unroll
      for (uint32_t& word : *next) word = NearestTf32(word);
      StoreWord(at, *next++);
    });
  }

 private:
  static constexpr Order kOrder = kIsHeld ? kAsRows : kAsColumns;

  uint32_t address_;
};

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

  Vectors<kHeadSize, kIsHeld> head;
  Vectors<kValueSize, kIsHeld> value;
};

// Copies the scalars of one head, for so many queries.
template <int kTokens, Order kOrder>
INLINE void CopyScalars(const Params& p, int head, int first, Range wanted, uint32_t shared) {
  const QueryScalars* const source = p.scalars + int64_t{head} * p.q_len + first;
#pragma unroll
  for (int round = 0; round < CeilDiv(kTokens, kThreads); ++round) {
    const int i = round * kThreads + threadIdx.x;
    if (i < kTokens) {
      CpAsyncIf<sizeof(QueryScalars)>(first + i >= wanted.begin && first + i < wanted.end,
                                      shared + LineOf<kOrder>(i) * sizeof(QueryScalars),
                                      source + i);
    }
  }
}

INLINE QueryScalars LoadScalars(uint32_t shared, int line) {
  uint32_t words[4];
  LoadWord(shared + line * sizeof(QueryScalars), words);
  return {__uint_as_float(words[0]), __uint_as_float(words[1]), __uint_as_float(words[2]), 0};
}

}  // namespace jax_fattn::portable
