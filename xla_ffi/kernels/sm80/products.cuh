// A warp's two kinds of product with a chunk: dot products of vectors, and weighted sums of them.
#pragma once

#include "xla_ffi/kernels/sm80/vectors.cuh"

namespace jax_fattn::portable {

// A main loop keeps a lane's place in a tile, unless that would make it spill.
INLINE uint32_t KeptInLoops(uint32_t offset) {
  constexpr bool kIsFull =
      kPass == kForward && kSlabs > 1 && kWidthOf<kValueSize> / 2 + 4 * kTiling.head_steps > 80;
  return IsShort(kPass) || kPass == kDBias || kIsFull ? offset : Kept(offset);
}

// A warp's share of the vectors that the block holds. Their first steps stay in registers.
template <int kSize, int kInRegisters, int kFetched>
class HeldVectors {
  using All = Vectors<kSize, true, kFetched>;

 public:
  // Loads the steps that never enter shared memory. The last of `count` tokens stands for any
  // later.
  INLINE void Fetch(const InRow<const char, kSize>& from, int first, int count) {
#pragma unroll
    for (int slab = 0; slab < kSlabs * (kFetched > 0); ++slab) {
      const int token = first + Warp() * kWarpTokens + slab * kSlabTokens + FirstRowOfLane();
      const char* const rows[] = {from.SliceAt(min(token, count - 1)),
                                  from.SliceAt(min(token + 1, count - 1))};
#pragma unroll
      for (int step = 0; step < kFetched; ++step) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int byte = step * kStepBytes + i / 2 * 16;
          const auto* word = reinterpret_cast<const uint32_t*>(rows[i % 2] + byte) + Lane() % 4;
          const uint32_t given = byte < from.SliceBytes() ? __ldg(word) : 0;
          fragments_[slab][step][i] = kRoundsInPlace ? NearestTf32(given) : given;
        }
      }
    }
  }

  // They must have arrived.
  INLINE void Take(const All& all) {
    address_ = all.RowAddress(Warp() * kWarpTokens + Lane() % 16) + Lane() / 16 * 16;
#pragma unroll
    for (int i = kSlabs * kFetched; i < kSlabs * kSteps; ++i) {
      if (i / kSlabs < kInRegisters)
        Load(i % kSlabs, i / kSlabs, fragments_[i % kSlabs][i / kSlabs]);
    }
  }

  template <bool kAdds = false>
  INLINE void Dot(const Vectors<kSize, false>& passing, int chunk, Logits (&dots)[kSlabs]) const {
    const uint32_t first = passing.RowAddress(chunk * kChunkTokens) + offset_;
#pragma unroll
    for (int i = 0; i < !kAdds * kSlabs * kChunkTokens / 2; ++i) dots[i % kSlabs][i / kSlabs] = 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Factor<4> own[kSlabs];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        uint32_t words[4];
        if (step >= kInRegisters) Load(slab, step, words);
        own[slab] = Factor<4>(step < kInRegisters ? fragments_[slab][step] : words, kRoundsInPlace);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t words[4];
        Ldmatrix(first + half * 16 * passing.kPitch + step * kStepBytes, words);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const Factor<2> columns(words + 2 * i, kRoundsInPlace);
#pragma unroll
          for (int slab = 0; slab < kSlabs; ++slab)
            AddProduct<kHeld == kKeySide>(dots[slab] + 8 * half + 4 * i, own[slab], columns);
        }
      }
    }
    AddOtherSlices(dots);
  }

 protected:
  static constexpr int kSteps = StepsOf(kWidthOf<kSize>, kBytesOf<Element>);

  INLINE void Load(int slab, int step, uint32_t (&words)[4]) const {
    Ldmatrix(address_ + slab * kSlabTokens * All::kPitch + (step - kFetched) * kStepBytes, words);
  }

  uint32_t address_;
  const uint32_t offset_ = KeptInLoops(
      (Lane() % 8 + Lane() / 16 * 8) * Vectors<kSize, false>::kPitch + (Lane() & 8) * 2);
  uint32_t fragments_[kSlabs][kSteps][4];
};

template <int kSize, bool kOfValue = false>
using Held = HeldVectors<kSize, kOfValue ? kTiling.value_steps : kTiling.head_steps,
                         StepsOf(kWidthOf<kSize>, kBytesOf<Element>) -
                             VectorsOf<kSize, true, kOfValue>::kSteps>;

// Each slab's 16 vectors, which are summed from the same ones with different weights.
template <int kSize>
class Sums {
  static constexpr int kWidth = CeilDiv(kWidthOf<kSize>, 16) * 16,
                       kPitch = Vectors<kSize, false>::kPitch;
  // No instruction transposes float32. So a lane reads a run of features, one for each of so many
  // products, and ends up with twice as many in a row.
  static constexpr int kRun = kIsWide<Element> && kWidth % 32 == 0 ? 4 : 2;

 public:
  INLINE void Add(const NarrowP (&P)[kSlabs], const Vectors<kSize, false>& passing, int chunk) {
    constexpr int kDepth = kStepBytes / kBytesOf<Element>;
    const uint32_t first = passing.RowAddress(chunk * kChunkTokens) + offset_;
#pragma unroll
    for (int step = 0; step < kChunkTokens / kDepth; ++step) {
      Factor<4> own[kSlabs];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) own[slab] = Factor<4>(P[slab][step]);
#pragma unroll
      for (int run = 0; run < kWidth / 8; run += kRun) {
        uint32_t words[2 * kRun];
        LoadRun(first + step * kDepth * kPitch + run * 8 * kBytesOf<Element>, kPitch, words);
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          const Factor<2> features(words + 2 * i, kRoundsInPlace);
#pragma unroll
          for (int slab = 0; slab < kSlabs; ++slab)
            AddProduct<kHeld == kKeySide>(of[slab] + 4 * (run + i), own[slab], features);
        }
      }
    }
  }

  // Adds a multiple of an output, as it was before it was rounded, to one of the lane's rows.
  // Gives the lane's share of that output's squared norm.
  INLINE float AddOutput(int slab, int second, float weight, const char* vector,
                         const signed char* remainders) {
    float square = 0;
    const auto add = [&](int j, uint32_t word) {
      const float x = __uint_as_float(word);
      of[slab][ElementOf(second, j)] += weight * x, square += x * x;
    };
    const auto* words = reinterpret_cast<const uint4*>(vector);
    if constexpr (kIsWide<Element>) {
#pragma unroll
      for (int j = 0; j < kWidth / 4; j += 4) {
        const uint4 x = FeatureOf(j) < kSize ? __ldg(words + FeatureOf(j) / 4) : uint4{};
        add(ColumnOf(j), x.x), add(ColumnOf(j + 1), x.y);
        add(ColumnOf(j + 2), x.z), add(ColumnOf(j + 3), x.w);
      }
    } else {
#pragma unroll
      for (int first = 0; first < kWidth / 8; first += 4) {
        const int word = min(first + Lane() % 4, kSize / 8 - 1);
        float x[8];
        Restore<Element>(__ldg(words + word),
                         __ldg(reinterpret_cast<const uint2*>(remainders) + word), x);
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
          uint32_t own[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) own[i] = __float_as_uint(x[2 * i + odd]);
          TransposeInQuad(own);
#pragma unroll
          for (int i = 0; i < 4 && first + i < kSize / 8; ++i) add(2 * (first + i) + odd, own[i]);
        }
      }
    }
    return square;
  }

  // A factor of zero gives zeros, whatever the sums are. A split stores float32. `vector` is the
  // whole one.
  template <bool kWithRemainders = false>
  INLINE void Store(int slab, int second, float factor, char* vector, bool exists,
                    signed char* remainders = nullptr) {
    float (&sums)[kWidth / 2] = of[slab];
#pragma unroll
    for (int j = 0; j < kWidth / 4; ++j) {
      if (factor == 0) sums[ElementOf(second, j)] = 0;
    }
    const int first = FirstFeature<kSize>(), words = FeaturesOf<kSize>() / 8;
    if constexpr (!kIsWide<Element> && kIsSplit) {
      StoreWideRow(sums, second, factor, reinterpret_cast<float*>(vector) + first, exists, words);
    } else if constexpr (!kIsWide<Element>) {
      StoreOutput<Element, kWithRemainders, /*kMayBeShort=*/(kSlices > 1)>(
          sums, second, factor, reinterpret_cast<uint4*>(vector) + first / 8,
          reinterpret_cast<uint2*>(remainders) + first / 8, exists, words);
    } else {
#pragma unroll
      for (int j = 0; j < kWidth / 4; j += 4) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          words[i] = __float_as_uint(sums[ElementOf(second, ColumnOf(j + i))] * factor);
        const int feature = FeatureOf(j);
        StoreIf(exists && feature < kSize, reinterpret_cast<uint4*>(vector) + feature / 4, words);
      }
    }
  }

  // Whether a row of the lane has NaN.
  INLINE bool HasNan(int slab, int second) const {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < kWidth / 4; ++j) sum += of[slab][ElementOf(second, j)];
    return sum != sum;
  }

  float of[kSlabs][kWidth / 2] = {};

 private:
  // In float32, the lane's j-th feature is this one of the vector, and in this of its columns.
  INLINE static int FeatureOf(int j) {
    return j / (2 * kRun) * 8 * kRun + Lane() % 4 * 2 * kRun + j % (2 * kRun);
  }
  static constexpr int ColumnOf(int j) {
    return 2 * (j / (2 * kRun) * kRun + j % kRun) + j % (2 * kRun) / kRun;
  }

  // Two words for each product.
  INLINE static void LoadRun(uint32_t address, int pitch, uint32_t (&words)[2 * kRun]) {
    if constexpr (kIsWide<Element>) {
      uint32_t rows[2][kRun];
      LoadWord(address, rows[0]), LoadWord(address + pitch, rows[1]);
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) words[i] = rows[i % 2][i / 2];
    } else {
      LdmatrixTrans(address, words);
    }
  }

  const uint32_t offset_ =
      KeptInLoops(kIsWide<Element> ? Lane() % 4 * 2 * kPitch + Lane() / 4 * 4 * kRun
                                   : Lane() % 16 * kPitch + Lane() / 16 * 16);
};

}  // namespace jax_fattn::portable
