// Vectors in shared memory, a row for each token, and their way there.
#ifndef XLA_FFI_KERNELS_SM80_VECTORS_CUH_
#define XLA_FFI_KERNELS_SM80_VECTORS_CUH_

#include "xla_ffi/kernels/common/mma.cuh"
#include "xla_ffi/kernels/sm80/variant.cuh"

namespace jax_fattn::portable {

struct Range {
  int begin, end;
};

// One head's vectors in one row of the batch.
template <typename Byte, int kSize>
struct InRow {
  static constexpr int kBytes = kSize * kBytesOf<Element>;

  INLINE InRow(Byte* all, int row, int tokens, int heads, int head)
      : first(all + (int64_t{row} * tokens * heads + head) * kBytes), stride(heads * kBytes) {}

  INLINE Byte* At(int token) const { return first + int64_t{token} * stride; }

  Byte* first;
  int stride;
};

template <int kSize, typename Byte>
INLINE InRow<Byte, kSize> OfQueries(const Params& p, Byte* all, int head) {
  return {all, p.heads.Quotient(head), p.q_len, int(p.heads.value), p.heads.Remainder(head)};
}

template <int kSize>
INLINE InRow<const char, kSize> OfKeys(const Params& p, const char* all, int head) {
  return {all, p.heads.Quotient(head), p.kv_len, p.kv_heads,
          p.group.Quotient(p.heads.Remainder(head))};
}

template <int kSize, bool kIsHeld>
class Vectors {
 public:
  static constexpr int kTokens = kIsHeld ? kHeldTokens : kTile;
  static constexpr int kPitch = PitchOf(kSize, kBytesOf<Element>), kBytes = kTokens * kPitch;
  static constexpr int kSteps = kPitch / 32;  // Of a product along a vector.

  INLINE explicit Vectors(uint32_t address) : address_(address) {}

  INLINE uint32_t RowAddress(int row) const { return address_ + row * kPitch; }
  INLINE uint32_t End() const { return address_ + kBytes; }

  // The tokens from `first` on. Those outside `wanted` may be NaN, and become zeros.
  INLINE void Copy(const InRow<const char, kSize>& from, int first, Range wanted) const {
    constexpr int kWords = 2 * kSteps, kStoredWords = kSize * kBytesOf<Element> / 16;
    const char* const source = from.At(first);
    const uint32_t count = max(wanted.end - wanted.begin, 0), lead = first - wanted.begin;
#pragma unroll
    for (int turn = 0; turn < CeilDiv(kTokens * kWords, kThreads); ++turn) {
      const bool is_even = kThreads % kWords == 0;
      const uint32_t index = threadIdx.x + (is_even ? 0 : turn * kThreads);
      const uint32_t word = index % kWords;
      const uint32_t token = index / kWords + (is_even ? turn * kThreads / kWords : 0);
      if ((turn + 1) * kThreads > kTokens * kWords && token >= kTokens) break;
      CopyIf<16>(lead + token < count && word < kStoredWords, RowAddress(RowOf(token)) + 16 * word,
                 source + 16 * word + uint64_t{token} * uint32_t(from.stride));
    }
  }

 private:
  INLINE static uint32_t RowOf(uint32_t token) {
    if (kIsHeld) return (token & ~15) | (token >> 1 & 7) | (token & 1) << 3;
    return (token & ~30) | (token >> 2 & 6) | (token & 6) << 2;
  }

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

  Vectors<kHeadSize, kIsHeld> head;
  Vectors<kValueSize, kIsHeld> value;
};

// Of one head, for so many queries, in their own order.
template <int kTokens>
INLINE void CopyScalars(const Params& p, int head, int first, Range wanted, uint32_t shared) {
  const RowScalars* const source = p.scalars + int64_t{head} * p.q_len + first;
#pragma unroll
  for (int turn = 0; turn < CeilDiv(kTokens, kThreads); ++turn) {
    const int i = turn * kThreads + threadIdx.x;
    if (i < kTokens) {
      CopyIf<sizeof(RowScalars)>(first + i >= wanted.begin && first + i < wanted.end,
                                 shared + i * sizeof(RowScalars), source + i);
    }
  }
}

// Of two neighbours, the first of which is even.
INLINE void LoadScalars(uint32_t shared, int token, RowScalars* both) {
  uint32_t words[4];
  LoadWord(shared + token * sizeof(RowScalars), words);
  both[0] = {__uint_as_float(words[0]), __uint_as_float(words[1])};
  both[1] = {__uint_as_float(words[2]), __uint_as_float(words[3])};
}

}  // namespace jax_fattn::portable

#endif  // XLA_FFI_KERNELS_SM80_VECTORS_CUH_
