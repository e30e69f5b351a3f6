// Brings an FP8 cache, and the queries that meet it, to 16 bits.
#pragma once

#include "xla_ffi/kernels/common/accumulator.cuh"
#include "xla_ffi/kernels/sm90/decode/shared.cuh"

namespace jax_fattn::hopper::decode {

#if STORED_STAGES

// A warpgroup between the producer and those that attend. Each thread keeps to one row.
class Widener {
 public:
  INLINE explicit Widener(Shared& shared) : shared_(shared), states_(shared) {}

  INLINE void Run() {
    while (true) {
      states_.items.WaitUntilFull();
      int tiles = ReadAsWarp(shared_.items[states_.items.stage()].tiles);
      if (tiles < 0) return;
      states_.items.Release();
#pragma unroll 1
      for (; tiles > 0; --tiles) {
        Widen<KeyElement, kHeadSize / 16>(shared_.key, states_.keys);
#if !SHARES_POOL
        Widen<Element, kValueSize / 16>(shared_.value, states_.values);
#endif
      }
    }
  }

 private:
  template <typename T, int kWords, typename Stages, typename At>
  INLINE void Widen(const Stages& stages, At& at) {
    constexpr int kPerRow = 128 / kKeyTile, kBatch = 4;
    // Through a shuffle, or ptxas keeps each pipeline's address for the whole loop, and spills.
    const uint32_t thread = Uniform(threadIdx.x) % 128 + Lane();
    const uint32_t row = thread % kKeyTile, first = thread / kKeyTile;
    const uint32_t from = shared_.stored[states_.stored.stage()].WordAddress(row, first);
    const uint32_t to = stages[at.stage()].WordAddress(row, 2 * first);
    // The word's bits that `first` has are zero in `word`.
    const auto further = [](uint32_t address, int word) {
      return (address ^ word % 8 * 16) + word / 8 * kKeyTile * kRowBytes;
    };
    const auto exists = [&](int word) {
      return word + kPerRow <= kWords || (word < kWords && word + first < kWords);
    };
    states_.stored.WaitUntilFull();
    at.WaitUntilEmpty();
#pragma unroll
    for (int begin = 0; begin < kWords; begin += kBatch * kPerRow) {
      uint32_t bytes[kBatch][4];
#pragma unroll
      for (int i = 0, word = begin; i < kBatch; ++i, word += kPerRow)
        if (exists(word)) LoadWord(further(from, word), bytes[i]);
#pragma unroll
      for (int i = 0, word = begin; i < kBatch; ++i, word += kPerRow) {
        if (!exists(word)) continue;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          uint32_t pairs[4];
          ToHalves(Stored{}, bytes[i][2 * half], pairs[0], pairs[1]);
          ToHalves(Stored{}, bytes[i][2 * half + 1], pairs[2], pairs[3]);
#pragma unroll
          for (uint32_t& pair : pairs) {
            const float2 wide = Unpack<Float16>(pair);
            // Exact, so the upper halves will do.
            if (!kIsHalf<T>)
              pair = __byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632);
          }
          StoreWord(further(to, 2 * word + half), pairs);
        }
      }
    }
    states_.stored.ReleaseAsLane();
    FenceProxyAsync();
    at.full().ArriveAsWarp();
    at.Advance();
  }

  Shared& shared_;
  PipelineStates states_;
};

#endif

// Rewrites a warp's queries in place. A power of two brings each into float16's range, so none of
// its bits that count is lost. Gives what then multiplies the dot products of the lane's two, which
// is positive: the queries take `factor`'s sign.
INLINE void NarrowQueries(const Tile<kUnitVectors, kHeadWidth>& tile, float factor, int barrier,
                          float (&factors)[2]) {
  const int row = threadIdx.x / 32 % 4 * 16;
  float peaks[2] = {}, powers[2];
#pragma unroll 4
  for (int step = 0; step < kHeadSize / 16; ++step) {
    uint32_t words[4];
    Ldmatrix(tile.FragmentAddress(row, step), words);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = Unpack<Element>(words[i]);
      peaks[i % 2] = fmaxf(peaks[i % 2], fmaxf(fabsf(pair.x), fabsf(pair.y)));
    }
  }
#pragma unroll
  for (int second = 0; second < 2; ++second) {
    const float peak = MaxOfQuad(peaks[second]);
    const int exponent = min(127 + 14 - (__float_as_int(peak) >> 23), 64);
    const float power = __int_as_float((127 + exponent) << 23);
    powers[second] = factor > 0 ? power : factor < 0 ? -power : factor;
    factors[second] = factor == 0 ? 1 : fabsf(factor) * __int_as_float((127 - exponent) << 23);
  }
#pragma unroll 4
  for (int step = 0; step < kHeadSize / 16; ++step) {
    uint32_t words[4];
    Ldmatrix(tile.FragmentAddress(row, step), words);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = Unpack<Element>(words[i]);
      words[i] = Pack<KeyElement>(pair.x * powers[i % 2], pair.y * powers[i % 2]);
    }
    Stmatrix(tile.FragmentAddress(row, step), words);
  }
  FenceProxyAsync();
  BarSync(barrier, 128);
}

}  // namespace jax_fattn::hopper::decode
