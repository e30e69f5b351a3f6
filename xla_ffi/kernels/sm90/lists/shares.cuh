// An entry's share of a vector waits in the workspace until all the token's entries are merged. It
// is in 16-bit steps of its greatest feature: bfloat16 would be too coarse for an exact delta.
// For float16 so are those steps, and a fine share then has what they leave out.
#pragma once

#include "xla_ffi/kernels/sm90/lists/runs.cuh"

namespace jax_fattn::hopper::lists {

// Added to a small number, this leaves it in the low 16 bits, with an offset of 2^15.
inline constexpr float kRounder = (1 << 23) + (1 << 15);
inline constexpr float kFineSteps = 1 << 15;  // A step has so many.

// A share has so many words. Word c of each four has the c-th pair of features of all four.
constexpr int ShareWords(int size) { return CeilDiv(size, 32) * 4; }

INLINE uint32_t LowHalves(float first, float second) {
  return __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x5410);
}

// Stores the first `words` of one of the lane's rows, and gives its step.
template <bool kWithFine = false, int kCount>
INLINE float StoreShare(const float (&result)[kCount], int second, uint4* vector, bool exists,
                        int words, uint4* fine_vector = nullptr) {
  float peaks[2] = {};
#pragma unroll
  for (int j = 0; j < kCount / 2; ++j)
    peaks[j % 2] = MaxOrNan(peaks[j % 2], fabsf(result[ElementOf(second, j)]));
  float peak = MaxOrNan(peaks[0], peaks[1]);
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) peak = MaxOrNan(peak, __shfl_xor_sync(~0u, peak, bit));
  const float step = MaxOrNan(peak * (1.f / 32766), kLeastFloat), steps = __fdividef(1, step);
  const auto coarse = [&](float x) { return fmaf(x, steps, kRounder); };
  const auto fine = [&](float x) {
    return fmaf(fmaf(x, steps, kRounder - coarse(x)), kFineSteps, kRounder);
  };
#pragma unroll
  for (int first = 0; first < kCount / 4; first += 4) {
    uint32_t pairs[4], fine_pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* x = result + ElementOf(second, 2 * (first + i));
      pairs[i] = LowHalves(coarse(x[0]), coarse(x[1]));
      if (kWithFine) fine_pairs[i] = LowHalves(fine(x[0]), fine(x[1]));
    }
    StoreIf(exists && first < words, vector + first + Lane() % 4, pairs);
    if (kWithFine) StoreIf(exists && first < words, fine_vector + first + Lane() % 4, fine_pairs);
  }
  return step;
}

// A merging thread holds its features as the first row of a result.
using Merged = float[16];

INLINE void AddShare(Merged& sum, const uint32_t (&word)[4], float step) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t bits =
        __byte_perm(word[i / 2], __float_as_uint(1 << 23), i % 2 ? 0x7432 : 0x7410);
    float& own = sum[ElementOf(0, i)];
    own = fmaf(__uint_as_float(bits) - kRounder, step, own);
  }
}

// A thread of a merge has eight features of one vector of kSize.
template <int kSize>
struct Merger {
  static constexpr int kWords = ShareWords(kSize);

  INLINE explicit Merger(const Params& p) {
    const uint32_t thread = blockIdx.x * kPassThreads + threadIdx.x,
                   list = thread / kWords / kGroup;
    word = thread % kWords, head = thread / kWords % kGroup, place = thread / kWords;
    const int own_pair = p.tokens.Quotient(list), own_token = p.tokens.Remainder(list);
    exists = own_pair < p.pairs, pair = p.first_pair + own_pair, token = p.first_token + own_token;
    first_share = p.ShareOf(own_pair, own_token * p.count) + head;
  }

  // Calls `visit(scalars, word)` for the entries in order. One that names no key gets zeros.
  template <typename Scalars, bool kWithWords = true, typename Visit>
  INLINE void ForEachShare(const Params& p, const Word* shares, const Visit& visit) const {
    constexpr int kBatch = 4;  // The loads of so many are under way at once.
    const int32_t* const list = p.lists.indices + p.ListOf(pair, token) * p.count;
#pragma unroll 1
    for (int first = 0; first < p.count; first += kBatch) {
      bool is_named[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        is_named[i] = LoadIf(exists && first + i < p.count, list + first + i, -1) >= 0;
      uint32_t scalars[kBatch][4], words[kBatch][4];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int64_t share = first_share + (first + i) * kGroup;
        LoadIf(is_named[i], static_cast<const Scalars*>(p.share_scalars) + share, scalars[i]);
        if (kWithWords) LoadIf(is_named[i], shares + share * kWords + word, words[i]);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        Scalars own;
        memcpy(&own, scalars[i], sizeof(own));
        visit(own, words[i]);
      }
    }
  }

  template <bool kWithRemainders>
  INLINE void Store(const Params& p, const Merged& sum, float factor, char* all) const {
    const int first = word / 4 * 4;
    const int64_t place = (p.VectorOf(pair, token) + head) * (kSize / 8) + first;
    StoreOutput<Element, kWithRemainders, /*kMayBeShort=*/true>(
        sum, 0, factor, reinterpret_cast<uint4*>(all) + place,
        reinterpret_cast<uint2*>(p.remainders.out) + place, exists, kSize / 8 - first);
  }

  int word, head, pair, token;
  int place;  // This counts the launch's vectors.
  int64_t first_share;
  bool exists;
};

}  // namespace jax_fattn::hopper::lists
