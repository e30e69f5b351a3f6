// Makes integers of queries and keys.
#pragma once

#include "xla_ffi/kernels/attention/config.cuh"
#include "xla_ffi/kernels/common/mma.cuh"
#include "xla_ffi/kernels/sm90/eight_bits/documents.cuh"

namespace jax_fattn::hopper::eight_bits {

// A quad of lanes holds a vector, and multiplies it by a Hadamard matrix. That spreads an outlying
// feature over them all, and multiplies dot products by HEAD_SIZE.
class Rotated {
  static constexpr int kFragments = HEAD_SIZE / 32;

 public:
  // Each is a lane's words of a vector.
  using Words = uint32_t[kFragments][4];

  // One that does not exist reads as zeros.
  INLINE static void Load(bool exists, const char* vectors, int64_t index, Words& words) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
      LoadIf(exists, vectors + index * (2 * HEAD_SIZE) + 64 * i + Lane() % 4 * 16, words[i]);
  }

  // These are a lane's bytes of a frame's balance.
  using Powers = uint32_t[kFragments][2];

  INLINE static void LoadFrame(bool exists, const char* frame, Words& centre, Powers& powers) {
    Load(exists, frame, 0, centre);
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
      LoadIf(exists, frame + 2 * HEAD_SIZE + 32 * i + Lane() % 4 * 8, powers[i]);
  }

  // Gives each quad the dot product of its two vectors.
  INLINE static float Dot(const Words& a, const Words& b) {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      MmaSync<Element>(sums, {a[i][0], 0, a[i][1], 0}, {b[i][0], b[i][1]});
      MmaSync<Element>(sums, {a[i][2], 0, a[i][3], 0}, {b[i][2], b[i][3]});
    }
    return __shfl_sync(~0u, Lane() / 4 % 2 ? sums[1] : sums[0], Lane() / 4 * 4 + Lane() / 8);
  }

  // The tensor cores mix sixteen features at a time. Signs come first, or the rotation would gather
  // a constant vector into one feature.
  template <int kSide, bool kSubtracts = false>
  INLINE void Add(const Words& words, const Powers& powers) {
    const uint32_t matrices[2][2] = {{MatrixWord(0, 0), MatrixWord(0, 1)},
                                     {MatrixWord(1, 0), MatrixWord(1, 1)}};
    const uint32_t signs = (Lane() % 4 + 1) * 0x9e3779b1u ^ (kSubtracts ? ~0u : 0);
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      uint32_t signed_words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        signed_words[j] = Balanced<kSide>(words[i][j], powers[i][j / 2] >> j % 2 * 16) ^
                          (__funnelshift_l(signs, signs, 4 * i + j + i / 4 * 5) & 0x80008000);
      MmaSync<Element>(parts_[2 * i], signed_words, matrices[0]);
      MmaSync<Element>(parts_[2 * i + 1], signed_words, matrices[1]);
    }
  }

  // Mixes those sixteens, and gives the least scale by which the vector's integers fit. It is not
  // finite if the vector is not.
  INLINE float Finish() {
    constexpr float kLeastPeak = 0x1p-100f, kLargestRounded = 127.49f;
#pragma unroll
    for (int bit = 2; bit < HEAD_SIZE / 4; bit *= 2) {
#pragma unroll
      for (int i = 0; i < HEAD_SIZE / 4; ++i) {
        if (bit == 4 || i & bit) continue;
        const float low = At(i), high = At(i + bit);
        At(i) = low + high, At(i + bit) = low - high;
      }
    }
    float peak = kLeastPeak;
#pragma unroll
    for (int i = 0; i < HEAD_SIZE / 4; ++i) peak = MaxOrNan(peak, fabsf(At(i)));
    peak = MaxOrNan(peak, __shfl_xor_sync(~0u, peak, 1));
    return MaxOrNan(peak, __shfl_xor_sync(~0u, peak, 2)) * (1 / kLargestRounded);
  }

  INLINE void StoreIntegers(bool exists, float scale, char* vector) const {
    constexpr float kRounder =
        0x1.8p23f;  // Added to a float, it leaves an integer in the low bits.
    const float factor = __fdividef(1, scale);
    const auto bits = [&](float x) { return __float_as_uint(fmaf(x, factor, kRounder)); };
#pragma unroll
    for (int i = 0; i < HEAD_SIZE / 64; ++i) {
      uint32_t words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto& [a, b, c, d] = parts_[4 * i + j];
        words[j] = __byte_perm(__byte_perm(bits(a), bits(b), 0x40),
                               __byte_perm(bits(c), bits(d), 0x40), 0x5410);
      }
      StoreIf(exists, reinterpret_cast<uint4*>(vector) + 4 * i + Lane() % 4, words);
    }
  }

 private:
  INLINE float& At(int i) { return parts_[i / 4][i % 4]; }

  template <int kSide>
  INLINE static uint32_t Balanced(uint32_t pair, uint32_t bytes) {
    constexpr uint32_t kOnes = kIsHalf<Element> ? 0x3c003c00 : 0x3f803f80;
    constexpr uint32_t kOctave = kIsHalf<Element> ? 1 << 10 : 1 << 7;
    const uint32_t powers = __byte_perm(bytes, 0, 0x4140);
    return MultiplyPairs<Element>(
        pair, kOnes - kOctave * (kSide == kKeySide ? powers : kBalanceRange * 0x10001 - powers));
  }

  // The lane's word of the matrix's `eight`-th columns and `half`-th rows.
  INLINE static uint32_t MatrixWord(int eight, int half) {
    const int column = 8 * eight + Lane() / 4, row = 8 * half + Lane() % 4 * 2;
    return Pack<Element>(__popc(row & column) % 2 ? -1 : 1,
                         __popc((row + 1) & column) % 2 ? -1 : 1);
  }

  float parts_[2 * kFragments][4] = {};
};

// `block` counts among those of the queries.
INLINE void QuantizeQueries(const Params& p, uint32_t block) {
  const uint32_t wanted = block * kBlockKeys + threadIdx.x / 4;
  const uint32_t vector = wanted < p.Vectors(kQuerySide) ? wanted : 0;
  const int head = p.by_heads.Remainder(vector), place = p.by_heads.Quotient(vector);
  const int token = p.by_queries.Remainder(place), row = p.by_queries.Quotient(place);
  const Row own(p, row);
  const int id = vector == wanted ? own.IdOf(kQuerySide, token) : -1;
  QueryScale* const result =
      p.query_scales + (int64_t{row} * p.by_heads.value + head) * p.QueryPitch() + token;
  // A warp of the forward looks at the scales of all its rows, live or not.
  if (vector == wanted && Lane() % 4 == 0) {
    if (id < 0) *result = {};
    if (token + 1 == p.q_len && token + 1 < p.QueryPitch()) result[1] = {};
  }
  if (__all_sync(~0u, id < 0)) return;

  Rotated::Words words, centre;
  Rotated::Powers powers;
  Rotated::Load(id >= 0, p.query, vector, words);
  const Range document = id >= 0 ? own.KeysWith(id) : Range{};
  Rotated::LoadFrame(document.begin < document.end,
                     own.FrameOf(document, p.by_group.Quotient(head)), centre, powers);
  const float shift = Rotated::Dot(words, centre);
  Rotated query;
  query.Add<kQuerySide>(words, powers);
  const float scale = query.Finish();
  query.StoreIntegers(id >= 0, scale, p.integers[kQuerySide] + int64_t{vector} * HEAD_SIZE);
  if (id >= 0 && Lane() % 4 == 0)
    *result = {scale * (float(1 << kBalanceRange) / HEAD_SIZE), shift};
}

// Gives the scale of the key's group, or zero if some key of the block would lose too much by
// sharing. A key that takes no part has a scale of zero.
INLINE float SharedScale(int key, float own, bool spans_block) {
  // FP8 values leave an error beside which the keys' counts for less.
  const float largest_ratio = spans_block ? 4 : 2.5f;
  __shared__ float scales[kBlockKeys];
  const int place = PlaceOfKey(key);
  if (Lane() % 4 == 0) scales[place] = own;
  __syncthreads();
  float shared = 0;
  for (int first = spans_block ? place % 16 / 4 * 4 : place / 4 * 4; first < kBlockKeys;
       first += spans_block ? 16 : kBlockKeys) {
#pragma unroll
    for (int i = 0; i < 4; ++i) shared = MaxOrNan(shared, scales[first + i]);
  }
  return __syncthreads_and(own == 0 || (shared <= largest_ratio * own && shared < Infinity()))
             ? shared
             : 0;
}

INLINE void QuantizeKeys(const Params& p, const KeyBlock& block) {
  const Row own(p, block.row);
  if (!block.Meets(own.keys())) return;
  const int key = threadIdx.x / 4, id = own.IdOf(kKeySide, block.first() + key);
  const int64_t vector =
      (int64_t{block.row} * p.kv_len + block.first() + key) * p.kv_heads + block.kv_head;
  Rotated::Words words, centre;
  Rotated::Load(id >= 0, p.key, vector, words);
  Rotated::Powers powers;
  Rotated::LoadFrame(id >= 0, own.FrameOf(id >= 0 ? own.KeysWith(id) : Range{}, block.kv_head),
                     centre, powers);
  Rotated centred;
  centred.Add<kKeySide>(words, powers), centred.Add<kKeySide, /*kSubtracts=*/true>(centre, powers);
  const float least = centred.Finish();
  const float shared =
      block.IsMixed(p, own) ? 0 : SharedScale(key, id >= 0 ? least : 0, p.fp8_values != nullptr);
  const float scale = shared > 0 ? shared : least;
  centred.StoreIntegers(id >= 0, scale, p.integers[kKeySide] + vector * HEAD_SIZE);
  if (Lane() % 4) return;
  ScaleRecord& record = block.RecordOf(p, key);
  const int place = PlaceOfKey(key % kRecordKeys);
  record.of_keys[place] = scale;
  if (place % 4 == 0) record.of_groups[place % 16 / 4][place / 16] = shared;
}

}  // namespace jax_fattn::hopper::eight_bits
