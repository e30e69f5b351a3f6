// The float32 sum of dquery, to which the blocks of a backward pass add in any order.
//
// It is [row, head, slab of queries, element, lane], as lanes hold a product. So each addition
// covers one whole line of the cache. A chunk's queries are shuffled as in shared memory.
#pragma once

#include "xla_ffi/kernels/sm80/scalars.cuh"

namespace jax_fattn::portable {

// A unit is 16 features, of which a lane has eight elements in each slab.
inline constexpr int kUnits = CeilDiv(kHeadSize, 16), kSlabFloats = 32 * 8 * kUnits;
inline constexpr int kChunkSlabs = kChunkTokens / kSlabTokens;

INLINE float* SumOfChunk(const Params& p, int head, int chunk) {
  const int64_t chunks = CeilDiv<uint32_t>(p.q_len, kChunkTokens);
  return p.dquery_sum + (head * chunks + chunk) * (kChunkSlabs * kSlabFloats);
}

// A chunk's dS in shared memory, as matrices of eight keys by eight queries. Each is one word of a
// fragment, in all lanes.
class SharedDS {
 public:
  INLINE explicit SharedDS(int chunk)
      : address_(FixedAddress() + kMemory.dS + chunk * kHeldTokens * kChunkTokens * 2) {}

  INLINE void Write(int slab, const NarrowP& dS) const {
    const uint32_t own = address_ + At(threadIdx.x % kCopyThreads / 32 * kSlabs, 0) + 4 * Lane();
#pragma unroll
    for (int i = 0; i < 4 * kChunkSlabs; ++i) {
      const int transposed = i % 2 * 2 + i / 2 % 2;
      StoreInteger(own + At(slab, i / 4) + transposed * kMatrixBytes, dS[i / 4][i % 4]);
    }
  }

  // Gives the fragment of a slab of queries by one of keys.
  INLINE void Read(int queries, int keys, uint32_t (&words)[4]) const {
    LdmatrixTrans(address_ + At(keys, queries) + 16 * Lane(), words);
  }

 private:
  static constexpr int kMatrixBytes = 128;

  INLINE static uint32_t At(int keys, int queries) {
    return (keys * kChunkSlabs + queries) * 4 * kMatrixBytes;
  }

  const uint32_t address_;
};

// A warp takes so many units at once. More share the reads of dS, but must fit the registers, and
// should give all warps as much to do.
constexpr int UnitsOfAPiece() {
  const auto time = [](int units) {
    return CeilDiv(kChunks * CeilDiv(kUnits, units), kTiling.warps) * (2 + 3 * units);
  };
  int best = 1;
  for (int units = 2; units <= (kUnits * kSlabs > 12 ? 2 : 3); ++units)
    best = time(units) < time(best) ? units : best;
  return best;
}

// Adds the block's share for the tile of queries from `first` on.
INLINE void AddToQuerySum(const Params& p, int head, int first) {
  constexpr int kOwnUnits = UnitsOfAPiece(), kPieces = CeilDiv(kUnits, kOwnUnits);
  const auto keys = Pair<true>(FixedAddress()).head;
#pragma unroll 1
  for (int round = 0; round < kChunks * kPieces; round += kTiling.warps) {
    const uint32_t piece = round + threadIdx.x % kCopyThreads / 32;
    const int number = kChunks > 1 ? piece / kPieces : 0, chunk = first / kChunkTokens + number;
    const int unit = (piece - number * kPieces) * kOwnUnits;
    if (kChunks * kPieces % kTiling.warps && Uniform(piece) >= kChunks * kPieces) break;
    if (kChunks * kRunTiles > 1 && (kChunks > 1 ? Uniform(chunk) : chunk) * kChunkTokens >= p.q_len)
      break;
    const uint32_t features = keys.RowAddress(Lane() % 16) + Lane() / 16 * 16 + unit * kStepBytes;
    const auto exists = [&](int i) { return kUnits % kOwnUnits == 0 || unit + i < kUnits; };
    float sums[kChunkSlabs][8 * kOwnUnits] = {};
#pragma unroll
    for (int step = 0; step < kHeldTokens / 16; ++step) {
      uint32_t dS[kChunkSlabs][4], words[4];
#pragma unroll
      for (int slab = 0; slab < kChunkSlabs; ++slab) SharedDS(number).Read(slab, step, dS[slab]);
#pragma unroll
      for (int i = 0; i < kOwnUnits; ++i) {
        LdmatrixTrans(features + 16 * step * keys.kPitch + exists(i) * i * kStepBytes, words);
#pragma unroll
        for (int j = 0; j < 2 * kChunkSlabs; ++j)
          MmaSync<Element>(sums[j / 2] + 8 * i + j % 2 * 4, dS[j / 2],
                           {words[j % 2 * 2], words[j % 2 * 2 + 1]});
      }
    }
    float* to = SumOfChunk(p, head, chunk) + 32 * 8 * unit + Lane();
    asm volatile("" : "+l"(to));  // Or the compiler would add the terms for every element.
#pragma unroll
    for (int i = 0; i < kOwnUnits; ++i) {
      if (!exists(i)) break;
#pragma unroll
      for (int j = 0; j < 8 * kChunkSlabs; ++j) {
        RedAdd(to + j / 8 * kSlabFloats + 32 * (8 * i + j % 8), sums[j / 8][8 * i + j % 8]);
      }
    }
  }
}

// Adds those elements of a slab's dS that float16 cannot hold, one by one, and zeroes them.
INLINE void AddHugeElements(const Params& p, int head, int chunk, int slab, Logits& dS) {
  constexpr float kLargestHalf = 65504;
  const auto keys = Pair<true>(FixedAddress()).head;
  const int first_key = Warp() * kWarpTokens + slab * kSlabTokens;
#pragma unroll
  for (int i = 0; i < 2 * kLaneColumns; ++i) {
    const bool is_huge = fabsf(dS[i]) > kLargestHalf && fabsf(dS[i]) < Infinity();
#pragma unroll 1
    for (uint32_t lanes = __ballot_sync(~0u, is_huge); lanes; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1, query = i / 4 * 8 + lane % 4 * 2 + i % 2;
      const float x = __shfl_sync(~0u, dS[i], lane);
      const uint32_t key = keys.RowAddress(first_key + i / 2 % 2 * 8 + lane / 4);
      float* const row =
          SumOfChunk(p, head, chunk) + query / kSlabTokens * kSlabFloats + query % 8 * 4;
#pragma unroll 1
      for (int pair = Lane(); pair < 8 * kUnits; pair += 32) {
        const float2 features = Unpack<Element>(LoadInteger(key + 4 * pair));
        float* const to = row + 32 * ElementOf(query / 8 % 2, pair / 4 * 2) + pair % 4;
        RedAdd(to, x * features.x), RedAdd(to + 32, x * features.y);
      }
    }
    if (is_huge) dS[i] = 0;
  }
}

// A block of the kernels before and after the pass has one chunk of one head.
struct HeadAndChunk {
  INLINE explicit HeadAndChunk(const Params& p) {
    const uint32_t chunks = CeilDiv<uint32_t>(p.q_len, kChunkTokens);
    const uint32_t of_all = p.heads.Quotient(blockIdx.x);
    row = of_all / chunks, chunk = of_all - row * chunks;
    head = row * p.heads.value + p.heads.Remainder(blockIdx.x);
  }

  int row, head, chunk;
};

// Finds the scalars, and zeroes the sum.
INLINE void PrepareQueries(const Params& p) {
  const HeadAndChunk at(p);
  float4* const sum = reinterpret_cast<float4*>(SumOfChunk(p, at.head, at.chunk));
#pragma unroll
  for (int i = 0; i < kChunkSlabs * kSlabFloats / 4; i += kPrepareThreads)
    sum[i + threadIdx.x] = {};
  const int own = at.chunk * kChunkTokens + threadIdx.x / 4, token = min(own, p.q_len - 1);
  const bool is_live = p.sees_all || p.sequences.IsLive(at.row, token, kQuerySide);
  const QueryScalars scalars = FindScalars(p, at.head, token, is_live);
  if (own == token && Lane() % 4 == 0) p.scalars[int64_t{at.head} * p.q_len + token] = scalars;
}

// Scales and narrows the sum.
INLINE void FinishQueries(const Params& p) {
  const HeadAndChunk at(p);
  const int slab = threadIdx.x / 32;
  const float* const from = SumOfChunk(p, at.head, at.chunk) + slab * kSlabFloats + Lane();
  float sums[8 * kUnits];
#pragma unroll
  for (int i = 0; i < 8 * kUnits; ++i) sums[i] = __ldcs(from + 32 * i);
  const float scale = Score(p.score, TracedScale(p.score, at.row)).dot_scale();
#pragma unroll
  for (int second = 0; second < 2; ++second) {
    const int token =
        at.chunk * kChunkTokens + LineOf<kAsColumns>(slab * kSlabTokens + RowInWarp(second));
    const bool is_dead =
        p.scalars[int64_t{at.head} * p.q_len + min(token, p.q_len - 1)].lse == Infinity();
#pragma unroll
    for (int j = 0; j < 4 * kUnits; ++j) {
      if (is_dead) sums[ElementOf(second, j)] = 0;
    }
    char* const vector = OfQueries<kHeadSize>(p, p.dquery, at.head).At(token);
    StoreRow<Element>(sums, second, scale, reinterpret_cast<uint4*>(vector), token < p.q_len,
                      kHeadSize / 8);
  }
}

}  // namespace jax_fattn::portable
