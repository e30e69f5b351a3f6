// The float32 sums of the keys' and the values' gradients, and the passes that finish them.
//
// Within each 16 features, a sum has the c-th pair of the first eight beside that of the last
// eight: what one lane gets from the tensor cores.
#pragma once

#include "xla_ffi/kernels/sm90/lists/gradients.cuh"

namespace jax_fattn::hopper::lists {

inline constexpr bool kIsOrdered = IS_SET(IS_ORDERED), kIsLatent = IS_SET(SHARES_POOL);
inline constexpr int kHeadWidth = CeilDiv(kHeadSize, kPanelWidth) * kPanelWidth;
inline constexpr int kValueWidth = CeilDiv(kValueSize, kPanelWidth) * kPanelWidth;
inline constexpr int kSumWidth = kHeadWidth + !kIsLatent * kValueWidth;

INLINE float* SumOf(const Params& p, int pair, int64_t key) {
  return p.sums + (pair * p.summed_keys + key) * kSumWidth;
}

// Eight neighbouring lanes have two rows of a result between them. They trade halves, so that each
// of their additions fills a cache line. These are the four rows that a lane then adds to.
INLINE int RowOfLine(int i) { return FirstRowOfWarp() + Lane() / 8 * 2 + i % 2 + i / 2 * 8; }

// Where those four go, counted in sums from `first` on. A negative one goes nowhere.
struct SumRows {
  float* first;
  int numbers[4];
};

template <int kWidth>
class Lines {
 public:
  INLINE explicit Lines(const float (&result)[kWidth / 2]) {
    const bool is_odd = Lane() & 4;
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      const int line = i / 8, second = i / 4 % 2, j = i % 4;
      const int element = 16 * line + 2 * second + j / 2 * 4 + j % 2;
      const float low = result[element], high = result[element + 8];
      const float got = __shfl_xor_sync(~0u, is_odd ? low : high, 4);
      quads_[2 * second][line][j] = is_odd ? got : low;
      quads_[2 * second + 1][line][j] = is_odd ? high : got;
    }
  }

  // A slot is written, and not added to.
  INLINE void AddTo(const SumRows& rows, int first_feature, bool is_slot) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (rows.numbers[i] < 0) continue;
      float* const row = rows.first + uint64_t{kSumWidth} * uint32_t(rows.numbers[i]);
#pragma unroll
      for (int line = 0; line < kWidth / 32; ++line) {
        float4* const to = reinterpret_cast<float4*>(row + first_feature + 32 * line) + Lane() % 8;
        const float* x = quads_[i][line];
        if (is_slot) {
          *to = {x[0], x[1], x[2], x[3]};
        } else {
          RedAdd4(to, x[0], x[1], x[2], x[3]);
        }
      }
    }
  }

 private:
  float quads_[4][kWidth / 32][4];
};

// Adds the slots of each key or block in the order of their places. A latent has slots for every
// entry, and blocks have one for the start of each run.
template <int kKeys>
INLINE void SumSlots(const Params& p) {
  constexpr int kQuads = kKeys * kSumWidth / 4;
  const int places = kIsLatent ? p.chunk_entries() : p.runs, stride = kIsLatent ? 1 : p.run_entries;
  const int own_places = kIsLatent ? kPlacesOfASummer : 1, summers = CeilDiv(places, own_places);
  const int pair = blockIdx.x / summers, first = blockIdx.x % summers * own_places;
  const int32_t* const indices = p.lists.sorted_indices + p.FirstPlace(p.first_pair + pair);
  const int32_t* const entries = p.lists.sorted_entries + p.FirstPlace(p.first_pair + pair);
  for (int begin = first; begin < min(first + own_places, places); ++begin) {
    const int index = indices[begin * stride];
    if (index < 0 || (begin > 0 && indices[(begin - 1) * stride] == index)) continue;
    int end = begin + 1;
    while (end < places && indices[end * stride] == index) ++end;
    float4* const sums = reinterpret_cast<float4*>(SumOf(p, p.first_pair + pair, index * kKeys));
    for (int quad = threadIdx.x; quad < kQuads; quad += blockDim.x) {
      float4 sum = sums[quad];
#pragma unroll 4
      for (int place = begin; place < end; ++place) {
        const int64_t slot = int64_t{pair} * places + (kIsLatent ? entries[place] : place);
        for (int unit = 0; unit < p.units.value; ++unit) {
          const float4 x = __ldcs(reinterpret_cast<const float4*>(p.slots) +
                                  (slot * p.units.value + unit) * kQuads + quad);
          sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
        }
      }
      sums[quad] = sum;
    }
  }
}

// Puts 16 features of a sum in order, scales and narrows them, and stores those below `size`.
INLINE void FinishChunk(const float* chunk, float factor, char* all, int64_t vector, int size,
                        int feature) {
  uint32_t words[2][4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float4 x = __ldcs(reinterpret_cast<const float4*>(chunk) + i);
    words[0][i] = Pack<Element>(x.x * factor, x.y * factor);
    words[1][i] = Pack<Element>(x.z * factor, x.w * factor);
  }
  uint4* const to = reinterpret_cast<uint4*>(all + 2 * (vector * size + feature));
#pragma unroll
  for (int i = 0; i < 2; ++i) StoreIf(feature + 8 * i < size, to + i, words[i]);
}

// A thread has 16 features. The launch has all the pairs.
INLINE void FinishKeys(const Params& p) {
  constexpr int kChunks = kSumWidth / 16;
  const int64_t thread = int64_t{blockIdx.x} * kPassThreads + threadIdx.x;
  const uint32_t place = thread / kChunks, pair = place / p.kv_len, key = place % p.kv_len;
  if (pair >= p.pairs) return;
  const int first = thread % kChunks * 16;
  const bool is_of_key = first < kHeadWidth;
  FinishChunk(SumOf(p, pair, key) + first, LastFactor(p, pair), is_of_key ? p.dkey : p.dvalue,
              p.FirstKeyOf(pair) + int64_t{key} * p.kv_heads.value,
              is_of_key ? kHeadSize : kValueSize, first - !is_of_key * kHeadWidth);
}

}  // namespace jax_fattn::hopper::lists
