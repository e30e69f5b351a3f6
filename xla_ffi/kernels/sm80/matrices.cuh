// A step's tiles of the bias, the kept keys, the mask's bits and the segment ids. They come with
// its vectors, since a plain load would wait behind the copies for the next step.
#pragma once

#include "xla_ffi/kernels/sm80/walk.cuh"

namespace jax_fattn::portable {

inline constexpr bool kHoldsQueries = kHeld == kQuerySide;
inline constexpr int kStepQueries = kHoldsQueries ? kHeldTokens : kTile;
inline constexpr int kStepKeys = kHoldsQueries ? kTile : kHeldTokens;

// The first of each side.
struct Corner {
  int query, key;
};

template <int kLines, int kKeyBytes, Order kOrder, typename T>
INLINE void CopyTile(const Matrices<T>& all, int head, int line, int key, uint32_t shared,
                     int pitch) {
  const int width = all.width * sizeof(T);
  // A lone line stands for all.
  const bool is_shared = all.lines == 1;
  CopyLines<kLines, kStepKeys * kKeyBytes / 16, kOrder>(
      shared, pitch,
      reinterpret_cast<const char*>(all.Line(all.IndexOf(head), line)) + key * kKeyBytes,
      is_shared ? 0 : width, {0, is_shared ? kLines : all.lines - line},
      (width - key * kKeyBytes) / 16);
}

// Its tangent lies before it.
INLINE uint32_t BiasAddress(uint32_t stage, bool of_tangent) {
  return (kPass == kDBias ? FixedAddress() : stage) + kMemory.bias.start -
         of_tangent * kMemory.bias.lines * kMemory.bias.pitch;
}

template <bool kOfTangent = false>
INLINE void CopyBias(const Matrices<char>& all, int head, Corner at, uint32_t stage) {
  if constexpr (kHasBias) {
    CopyTile<kMemory.bias.lines, kBytesOf<Bias>, kHoldsQueries ? kAsGiven : kAsColumns>(
        all, head, at.query, at.key, BiasAddress(stage, kOfTangent), kMemory.bias.pitch);
  }
}

INLINE void CopyIds(const Params& p, int head, Corner at, uint32_t stage) {
  const int32_t* const row = p.ids.data + p.heads.Quotient(head) * p.ids.stride;
#pragma unroll
  for (int first = 0; first < kStepKeys + kStepQueries; first += kCopyThreads) {
    const int i = first + threadIdx.x;
    const int index = i < kStepKeys ? at.key + i : p.kv_len + at.query + i - kStepKeys;
    if (i < kStepKeys + kStepQueries)
      CpAsyncIf<4>(index < p.kv_len + p.q_len, stage + kMemory.ids + 4 * i, row + index);
  }
}

INLINE void CopyMatrices(const Params& p, Step step, int head, Corner at, uint32_t stage) {
  if (kPass != kDBias) CopyBias(p.score.bias, head, at, stage);
  if (kHasKeptKeys)
    CopyTile<1, 2, kAsGiven>(p.score.kept_keys, head, 0, at.key, stage + kMemory.kept_keys.start,
                             0);
  if (!kAsksMask || !step.Has(Step::kPartialInBlock)) return;
  if (p.ids.data) CopyIds(p, head, at, stage);
  if (p.mask.bits.data) {
    CopyTile<kStepQueries / kQueriesPerWord, 2, kAsGiven>(
        p.mask.bits, head, at.query / kQueriesPerWord, at.key, stage + kMemory.bits.start,
        kMemory.bits.pitch);
  }
}

// What a lane needs of them for one slab and one chunk.
class LaneMatrices {
 public:
  INLINE LaneMatrices(uint32_t stage, int slab, int chunk) : stage_(stage), chunk_(chunk) {
    const int held = Warp() * kWarpTokens + slab * kSlabTokens + FirstRowOfLane();
    const int passing = chunk * kChunkTokens + FirstColumnOfLane();
    own_ = kHoldsQueries ? Corner{held, passing} : Corner{passing, held};
  }

  // Reads the bias in the order of the logits.
  INLINE void ReadBias(Logits& bias, bool of_tangent = false) const {
    constexpr int kPitch = kBiasHasLines * kMemory.bias.pitch, kPairWords = kIsWide<Bias> ? 2 : 1;
    uint32_t words[kLaneColumns * kPairWords], kept[4] = {~0u, ~0u, ~0u, ~0u};
    if (kHasKeptKeys && !of_tangent) ReadHalves(stage_ + kMemory.kept_keys.start, kept);
    const uint32_t first = BiasAddress(stage_, of_tangent) + own_.key * kBytesOf<Bias>;
    if constexpr (kHoldsQueries) {
#pragma unroll
      for (int i = 0; i < 2 * kPairWords; ++i)
        Read<4>(first + (own_.query + i / kPairWords) * kPitch + i % kPairWords * 16,
                words + 4 * i);
    } else {
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j)
        Read<kPairWords>(first + (chunk_ * kChunkTokens + ColumnOfLane(j)) * kPitch,
                         words + j * kPairWords);
    }
#pragma unroll
    for (int pair = 0; pair < kLaneColumns; ++pair) {
      const uint32_t *own = words + pair * kPairWords,
                     own_kept = kept[kHoldsQueries ? pair % 4 : 0];
      const float2 both = kIsWide<Bias> ? WidePair(own[0], own[kPairWords - 1], own_kept)
                                        : Unpack<Bias>(WithKeptKeys(own[0], own_kept));
      const int element = kHoldsQueries ? ElementOf(pair / 4, pair % 4 * 2) : ElementOf(0, pair);
      bias[element] = both.x, bias[element + (kHoldsQueries ? 1 : 2)] = both.y;
    }
  }

  INLINE void KeepSetBits(uint32_t (&visible)[2]) const {
    uint32_t words[4];
    ReadHalves(stage_ + kMemory.bits.start + own_.query / kQueriesPerWord * kMemory.bits.pitch,
               words);
    const int shift = own_.query % kQueriesPerWord;
    if constexpr (kHoldsQueries) {
      // These are the bits of the two queries, for the even keys and for the odd ones.
      uint32_t pairs = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs |= (words[i] >> shift & 0x00030003) << 2 * i;
      visible[0] &= (pairs & 0x55) | (pairs >> 15 & 0xaa);
      visible[1] &= (pairs >> 1 & 0x55) | (pairs >> 16 & 0xaa);
    } else {
      visible[0] &= words[0] >> shift, visible[1] &= words[0] >> shift >> 16;
    }
  }

  INLINE void KeepEqualIds(uint32_t (&visible)[2]) const {
    const uint32_t keys = stage_ + kMemory.ids + 4 * own_.key;
    const uint32_t queries = stage_ + kMemory.ids + 4 * (kStepKeys + own_.query);
    uint32_t held[2], passing[kLaneColumns];
    Read<2>(kHoldsQueries ? queries : keys, held);
#pragma unroll
    for (int j = 0; j < kLaneColumns; j += 4)
      Read<4>((kHoldsQueries ? keys : queries) + 4 * j, passing + j);
#pragma unroll
    for (int i = 0; i < 2 * kLaneColumns; ++i) {
      if (passing[i / 2] != held[i % 2]) visible[i % 2] &= ~(1u << i / 2);
    }
  }

 private:
  template <int kWords>
  INLINE static void Read(uint32_t address, uint32_t* words) {
    if constexpr (kWords == 1) {
      words[0] = LoadInteger(address);
    } else {
      LoadWord(address, *reinterpret_cast<uint32_t (*)[kWords]>(words));
    }
  }

  // Reads from a line that has 16 bits for each key.
  INLINE void ReadHalves(uint32_t line, uint32_t (&words)[4]) const {
    Read<kHoldsQueries ? 4 : 1>(line + 2 * own_.key, words);
  }

  const uint32_t stage_;
  const int chunk_;
  Corner own_;
};

}  // namespace jax_fattn::portable
