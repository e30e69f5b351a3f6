// What a lane holds of a wgmma's result: two rows, eight apart, and two adjacent columns of every
// eight. A set of its columns is a bit for each.
#pragma once

#include "xla_ffi/kernels/common/memory.cuh"

namespace jax_fattn {

INLINE int RowInWarp(int second) { return Lane() / 4 + 8 * second; }
INLINE int ColumnOfLane(int j) { return j / 2 * 8 + j % 2 + Lane() % 4 * 2; }
constexpr int ElementOf(int second, int j) { return j / 2 * 4 + 2 * second + j % 2; }

// So many columns of a result, as the fragments of the next product's first factor. In float32 its
// columns are out of order, and so must the second factor's rows be.
template <typename T, int kColumns>
using Narrowed = uint32_t[kColumns * kBytesOf<T> / 32][4];

// An even element and the next.
template <typename T, int kSteps>
INLINE void SetP(uint32_t (&P)[kSteps][4], int element, float low, float high) {
  if constexpr (kIsWide<T>) {
    P[element / 4][element / 2 % 2] = __float_as_uint(low);
    P[element / 4][element / 2 % 2 + 2] = __float_as_uint(high);
  } else {
    P[element / 8][element / 2 % 4] = Pack<T>(low, high);
  }
}

template <typename T, int kSteps>
INLINE void ZeroP(uint32_t (&P)[kSteps][4], int element) {
  if constexpr (kIsWide<T>) {
    P[element / 4][element / 2 % 2 + element % 2 * 2] = 0;
  } else {
    P[element / 8][element / 2 % 4] &= element % 2 ? 0xffff : 0xffff0000;
  }
}

// Gives those of the lane's columns that lie before `end`, in a result that is at most 128 wide.
template <int kWidth>
INLINE uint32_t ColumnsBefore(int end) {
  const uint32_t reach = min(max(end - ColumnOfLane(0), 0), kWidth);
  const uint32_t count = reach / 8 * 2 + min(reach % 8, 2u);
  return kWidth < 128 ? (1u << count) - 1 : __funnelshift_lc(~0u, 0, count);
}

// All but the set of columns in each of the lane's rows become `hidden`.
template <int kCount>
INLINE void HideOtherColumns(float (&result)[kCount], const uint32_t (&columns)[2],
                             float hidden = -Infinity()) {
#pragma unroll
  for (int second = 0; second < 2; ++second) {
#pragma unroll
    for (int j = 0; j < kCount / 2; ++j) {
      if (!(columns[second] >> j & 1)) result[ElementOf(second, j)] = hidden;
    }
  }
}

// These reduce over the four lanes that share a row.
INLINE bool IsAnyInQuad(bool x) { return __ballot_sync(~0u, x) >> Lane() / 4 * 4 & 15; }
INLINE float SumOfQuad(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}
INLINE float MaxOfQuad(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

INLINE float SumOfWarp(float x) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) x += __shfl_xor_sync(~0u, x, bit);
  return x;
}

// Afterwards lane c of each four has word c of all four, in the order of the lanes.
INLINE void TransposeInQuad(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool is_upper = Lane() & bit;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const uint32_t got = __shfl_xor_sync(~0u, is_upper ? words[low] : words[low + bit], bit);
      words[low] = is_upper ? got : words[low];
      words[low + bit] = is_upper ? words[low + bit] : got;
    }
  }
}

struct NothingBeside {
  INLINE void operator()(int, bool) const {}
};

// Scales and narrows one of the lane's rows, into a vector of `words` times 16 bytes. That may be
// one word narrower than the result, or with kMayBeShort any number. `beside` is told the first of
// each four words, and whether the lane has stored its one.
template <typename T, bool kMayBeShort = false, bool kIsStreamed = false, int kCount,
          typename Beside = NothingBeside>
INLINE void StoreRow(const float (&result)[kCount], int second, float factor, uint4* vector,
                     bool exists, int words, const Beside& beside = {}) {
  constexpr int kWords = kCount / 4;
#pragma unroll
  for (int first = 0; first < kWords; first += 4) {
    uint32_t pairs[4] = {};
#pragma unroll
    for (int i = 0; i < 4 && first + i < kWords; ++i) {
      const int element = ElementOf(second, 2 * (first + i));
      pairs[i] = Pack<T>(result[element] * factor, result[element + 1] * factor);
    }
    TransposeInQuad(pairs);
    const bool is_inside = (!kMayBeShort && first + 4 < kWords) ||
                           first + Lane() % 4 < (kMayBeShort ? min(words, kWords) : words);
    StoreIf<kIsStreamed>(exists && is_inside, vector + Lane() % 4 + first, pairs);
    beside(first, exists && is_inside);
  }
}

// Scales and narrows one of the lane's rows, into a vector of FP8 that is as wide as the result.
template <typename Fp8, int kCount>
INLINE void StoreFp8Row(const float (&result)[kCount], int second, float factor, uint4* vector,
                        bool exists) {
#pragma unroll
  for (int first = 0; first < kCount / 8; first += 4) {
    uint32_t fours[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto at = [&](int j) {
        return result[ElementOf(second, 4 * (first + i) + j)] * factor;
      };
      fours[i] = PackFour<Fp8>(at(0), at(1), at(2), at(3));
    }
    TransposeInQuad(fours);
    StoreIf(exists, vector + Lane() % 4 + first,
            {__byte_perm(fours[0], fours[1], 0x5410), __byte_perm(fours[2], fours[3], 0x5410),
             __byte_perm(fours[0], fours[1], 0x7632), __byte_perm(fours[2], fours[3], 0x7632)});
  }
}

// Stores a row in float32, where a word stands for eight features too.
template <int kCount>
INLINE void StoreWideRow(const float (&result)[kCount], int second, float factor, float* vector,
                         bool exists, int words) {
#pragma unroll
  for (int word = 0; word < kCount / 4; ++word) {
    const int element = ElementOf(second, 2 * word);
    StoreIf(exists && word < words, reinterpret_cast<float2*>(vector + ColumnOfLane(2 * word)),
            {result[element] * factor, result[element + 1] * factor});
  }
}

}  // namespace jax_fattn
