// A warp's two products with a tile, straight from the cache's own type.
#pragma once

#include "xla_ffi/kernels/attention/factors.cuh"
#include "xla_ffi/kernels/common/order.cuh"
#include "xla_ffi/kernels/sm80/decode/tiles.cuh"
#include "xla_ffi/kernels/sm80/decode/widening.cuh"

namespace jax_fattn::portable::decode {

using Logits = float[kKeyTile / 2];
using NarrowP = Narrowed<Element, kKeyTile>;

template <int kLow, int kHigh>
INLINE uint32_t Widened(uint32_t bytes) {
  if constexpr (kWidens) return WidenPair<Element, Stored, kLow, kHigh>(bytes);
  return bytes;
}

// The warp's features of its 16 queries, in registers.
class Queries {
  static constexpr int kSteps = kMemory.own_head * kBytesOf<Element> / 32;

 public:
  // They take the sign of the keys' factor, so that the score can keep a positive one.
  INLINE Queries(const Params& p, const Item& item, float factor) {
    const float sign = factor > 0 ? 1 : factor < 0 ? -1 : factor;
    // A lane gets four bytes in a row of an FP8 key, so it takes those features of a query.
    const int first = Sharer() * 32 * kSteps + Lane() % 4 * (kWidens ? 8 : 4);
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int vector = VectorOfLane(0, second);
      const bool exists = second < kLaneVectors && vector < item.vectors;
      const int64_t index =
          p.PlaceOf(item.row, item.first_query, item.kv_head, item.first_vector + vector).vector;
      const char* const own = p.query + index * kQueryBytes + first;
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const int byte = i / 2 * 32 + i % 2 * (kWidens ? 4 : 16);
        const bool is_inside = kSharers * 32 * kSteps == kQueryBytes || first + byte < kQueryBytes;
        uint32_t word =
            exists && is_inside ? __ldg(reinterpret_cast<const uint32_t*>(own + byte)) : 0;
        if constexpr (kWidens) word = Times<Element>(word, sign, sign);
        words_[i / 2][i % 2 * 2 + second] = word;
      }
    }
  }

  INLINE void Dot(const Tile& tile, Logits& dots) const {
    constexpr int kPitch = kMemory.key_pitch, kStepBytes = kWidens ? 16 : 32;
    // Each load has one step of 32 keys in FP8, and else of 16.
    const uint32_t first =
        tile.keys + Sharer() * kSteps * kStepBytes +
        (kWidens ? Lane() * kPitch : (Lane() % 8 + Lane() / 16 * 8) * kPitch + (Lane() & 8) * 2);
    constexpr int kOctets = kWidens ? 4 : 2;
#pragma unroll
    for (float& x : dots) x = 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Factor<4> own(words_[step]);
#pragma unroll
      for (int key = 0; key < kKeyTile; key += 8 * kOctets) {
        uint32_t words[4];
        Ldmatrix(first + key * kPitch + step * kStepBytes, words);
#pragma unroll
        for (int i = 0; i < kOctets; ++i) {
          const uint32_t pair[] = {Widened<0, 1>(words[kWidens ? i : 2 * i]),
                                   Widened<2, 3>(words[kWidens ? i : 2 * i + 1])};
          AddProduct(dots + key / 2 + 4 * i, own, Factor<2>(pair));
        }
      }
    }
    if (kSharers > 1) AddParts(dots);
  }

 private:
  // The sharers add in one order, so they all get the same bits.
  INLINE static void AddParts(Logits& dots) {
    constexpr int kUnitThreads = 32 * kUnitWarps;
    const auto at = [](int thread, int i) {
      return MemoryAddress() + kMemory.parts + 4 * (i * kThreads + 4 * thread);
    };
#pragma unroll
    for (int i = 0; i < kKeyTile / 2; i += 4)
      StoreWord(at(threadIdx.x, i), reinterpret_cast<uint32_t (&)[4]>(dots[i]));
    // A barrier's name must be a constant, or the block would reserve all that there are.
#pragma unroll
    for (int warp = 0; warp < kUnitWarps; ++warp) {
      if (threadIdx.x / 32 % kUnitWarps == warp) BarSync(1 + warp, 32 * kSharers);
    }
#pragma unroll
    for (int i = 0; i < kKeyTile / 2; i += 4) {
#pragma unroll
      for (int sharer = 0; sharer < kSharers; ++sharer) {
        uint32_t words[4];
        LoadWord(at(threadIdx.x % kUnitThreads + sharer * kUnitThreads, i), words);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          dots[i + j] = (sharer ? dots[i + j] : 0) + __uint_as_float(words[j]);
      }
    }
  }

  uint32_t words_[kSteps][4];
};

// The warp's features of its 16 outputs.
class Sums {
  static constexpr int kPitch = kMemory.value_pitch, kUnits = kMemory.own_value / 16;

 public:
  INLINE void Add(const NarrowP& P, const Tile& tile) {
    const uint32_t first = tile.values + Sharer() * kMemory.own_value * kBytesOf<Stored>;
    if constexpr (kIsWide<Element>) {
      AddWide(P, first + ColumnOfLane(0) * kPitch + Lane() / 4 * 4);
    } else if constexpr (kWidens) {
      AddWidened(P, first + Lane() * kPitch);
    } else {
#pragma unroll
      for (int i = 0; i < kKeyTile / 16 * kUnits; ++i) {
        const int step = i / kUnits, unit = i % kUnits;
        uint32_t words[4];
        LdmatrixTrans(first + (16 * step + Lane() % 16) * kPitch + Lane() / 16 * 16 + 32 * unit,
                      words);
        MmaSync<Element>(of + 8 * unit, P[step], {words[0], words[1]});
        MmaSync<Element>(of + 8 * unit + 4, P[step], {words[2], words[3]});
      }
    }
  }

  // From FP8, the even features of each 16 have come first.
  INLINE void PutInOrder() {
#pragma unroll
    for (int i = 0; i < kUnits * kLaneVectors * kWidens; ++i) {
      float* const own = of + i / kLaneVectors * 8 + i % kLaneVectors * 2;
      const float given[2][2] = {{own[0], own[1]}, {own[4], own[5]}};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int half = j / 2, odd = j % 2, source = 2 * half + Lane() % 4 / 2;
        const float low = __shfl_sync(~0u, given[odd][0], source, 4),
                    high = __shfl_sync(~0u, given[odd][1], source, 4);
        own[4 * half + odd] = Lane() % 2 ? high : low;
      }
    }
  }

  float of[8 * kUnits] = {};

 private:
  // P's columns are out of order, so that a lane has two neighbouring keys.
  template <int kSteps>
  INLINE void AddWide(const uint32_t (&P)[kSteps][4], uint32_t first) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Factor<4> own(P[step]);
#pragma unroll
      for (int i = 0; i < 2 * kUnits; ++i) {
        const uint32_t at = first + 8 * step * kPitch + 32 * i;
        const uint32_t words[] = {uint32_t(LoadInteger(at)), uint32_t(LoadInteger(at + kPitch))};
        AddProduct(of + 4 * i, own, Factor<2>(words));
      }
    }
  }

  // A transposed word has two features of two keys.
  INLINE void AddWidened(const NarrowP& P, uint32_t first) {
#pragma unroll
    for (int i = 0; i < kKeyTile / 32 * kUnits; ++i) {
      const int chunk = i / kUnits, unit = i % kUnits;
      uint32_t words[4];
      LdmatrixTrans(first + 32 * chunk * kPitch + 16 * unit, words);
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const uint32_t low = words[2 * step], high = words[2 * step + 1];
        const auto& own = P[2 * chunk + step];
        MmaSync<Element>(of + 8 * unit, own, {Widened<0, 2>(low), Widened<0, 2>(high)});
        MmaSync<Element>(of + 8 * unit + 4, own, {Widened<1, 3>(low), Widened<1, 3>(high)});
      }
    }
  }
};

}  // namespace jax_fattn::portable::decode
