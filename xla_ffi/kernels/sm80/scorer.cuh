// From a chunk's dot products to its logits, the same in every pass: cap, addends and masks.
#ifndef XLA_FFI_KERNELS_SM80_SCORER_CUH_
#define XLA_FFI_KERNELS_SM80_SCORER_CUH_

#include "xla_ffi/kernels/sm80/reach.cuh"
#include "xla_ffi/kernels/sm80/walk.cuh"

namespace jax_fattn::portable {

// What a chunk reads from memory. It is asked for before the products, which hide the wait.
struct Chunk {
  static constexpr int kPairWords = kIsWide<Bias> ? 2 : 1;

  int column;  // The lane's first.
  bool is_cut, asks_mask;
  // For each slab, eight pairs of keys: of the two queries one after another, or of each query.
  uint32_t bias[kSlabs][kLaneColumns * kPairWords];
  uint32_t kept[4], bits[kSlabs][4];

  INLINE bool is_partial() const { return is_cut || asks_mask; }
};

class Scorer {
  static constexpr bool kHoldsQueries = kHeld == kQuerySide;

 public:
  INLINE explicit Scorer(const Params& p) : p_(p) {}

  // `first` is the block's first token.
  INLINE void SetTokens(int row, int first) {
    token_ = first + Warp() * kWarpTokens + FirstRowOfLane();
    reach_.Find(p_, row, token_);
  }

  INLINE void SetBias(int head) { bias_ = p_.terms.bias.Line(p_.terms.bias.IndexOf(head), 0); }

  // After the tokens. It is counted over all rows.
  INLINE void SetHead(int head) {
    const Terms& terms = p_.terms;
    head_ = head;
    if (kHasBias && kPass != kDBias) SetBias(head);
    if (kHasKeptKeys) kept_keys_ = terms.kept_keys.Line(terms.kept_keys.IndexOf(head), 0);
    if (kAsksMask) bits_ = p_.mask.bits.Line(p_.mask.bits.IndexOf(head), 0);
    if (kHasSlopes) slope_ = __ldg(terms.slopes + head);
    if (kHasDropout) seeds_ = terms.seeds[head];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (kHasKeptKeys && !kHoldsQueries) Read(kept_keys_ + KeyPair(slab), &own_kept_[slab]);
#pragma unroll
      for (int second = 0; second < 2 * kHasDropout; ++second)
        words_[slab][second] = DropoutWord(seeds_, kHeld, Token(slab, second));
    }
  }

  INLINE int head() const { return head_; }
  INLINE int Token(int slab, int second) const { return token_ + slab * kSlabTokens + second; }
  INLINE const WarpReach& reach() const { return reach_; }
  // What is left to multiply the results of Finish by.
  INLINE float scale() const { return kHasAddend ? 1 : kHasCap ? p_.soft_cap : p_.scale; }

  INLINE Chunk Fetch(int first, Coverage coverage) const {
    Chunk chunk;
    chunk.column = first + FirstColumnOfLane();
    chunk.is_cut = reach_.Cuts(first), chunk.asks_mask = kAsksMask && coverage == kPartial;
    // Past the end, any keys will do, since they are hidden.
    const int keys = min(chunk.column, (p_.kv_len - 1) & -kLaneColumns);
    if (kHasKeptKeys && kHoldsQueries) Read<4>(kept_keys_ + keys, chunk.kept);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (kHasBias) FetchBias(slab, chunk.column, keys, chunk.bias[slab]);
      if (!chunk.asks_mask || !p_.mask.bits.data) continue;
      const int query = kHoldsQueries ? Token(slab, 0) : chunk.column;
      const uint16_t* line = bits_ + int64_t{min(query / kQueriesPerWord, p_.mask.bits.lines - 1)} *
                                         p_.mask.bits.width;
      kHoldsQueries ? Read<4>(line + keys, chunk.bits[slab])
                    : Read(line + KeyPair(slab), chunk.bits[slab]);
    }
    return chunk;
  }

  // Under a cap, `capped` gets the tanh.
  INLINE void Finish(const Chunk& chunk, int slab, Logits& logits, Logits& capped) const {
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int ahead = Token(slab, second) - chunk.column, shift = reach_.Shift(slab, second);
      const float distance = ahead + (kHoldsQueries ? shift : -shift);
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j) {
        float& x = logits[ElementOf(second, j)];
        if (kHasCap) x = capped[ElementOf(second, j)] = Capped(x * p_.inner_scale);
        if (kHasAddend) {
          x = fmaf(x, kHasCap ? p_.soft_cap : p_.scale,
                   WithSlope(BiasOf(chunk, slab, second, j), slope_, distance - j));
        }
      }
    }
    if (chunk.is_partial()) Hide(chunk, slab, logits);
  }

  // The lanes find the words of a chunk's columns together.
  INLINE void FindDropoutWords(const Chunk& chunk, uint32_t (&of_columns)[kLaneColumns]) const {
    const int column = chunk.column - FirstColumnOfLane() + Lane();
    const uint32_t own = DropoutWord(seeds_, Side(1 - kHeld), column);
#pragma unroll
    for (int j = 0; j < kLaneColumns; ++j)
      of_columns[j] = __shfl_sync(~0u, own, FirstColumnOfLane() + j);
  }
  INLINE const auto& DropoutWordsOf(int slab) const { return words_[slab]; }

 private:
  template <int kWords = 1>
  INLINE static void Read(const void* global, uint32_t* words) {
    if constexpr (kWords == 4) {
      const uint4 x = __ldg(static_cast<const uint4*>(global));
      words[0] = x.x, words[1] = x.y, words[2] = x.z, words[3] = x.w;
    } else if constexpr (kWords == 2) {
      const uint2 x = __ldg(static_cast<const uint2*>(global));
      words[0] = x.x, words[1] = x.y;
    } else {
      words[0] = __ldg(static_cast<const uint32_t*>(global));
    }
  }

  // The special function unit's is good for 16 bits only.
  INLINE static float Capped(float x) { return kIsWide<Element> ? tanhf(x) : Tanh(x); }

  INLINE int KeyPair(int slab) const { return min(Token(slab, 0), (p_.kv_len - 1) & -2); }

  INLINE const char* BiasAt(int query, int key) const {
    const uint32_t line = kBiasHasLines ? min(query, p_.q_len - 1) : 0;
    return bias_ + key * kBytesOf<Bias> + uint64_t{line} * uint32_t(p_.terms.bias.width);
  }

  INLINE void FetchBias(int slab, int column, int keys, uint32_t* words) const {
    constexpr int kWords = Chunk::kPairWords;
    if constexpr (kHoldsQueries) {
#pragma unroll
      for (int i = 0; i < 2 * kWords; ++i)
        Read<4>(BiasAt(Token(slab, i / kWords), keys) + i % kWords * 16, words + 4 * i);
    } else {
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j)
        Read<kWords>(BiasAt(column + j, KeyPair(slab)), words + j * kWords);
    }
  }

  INLINE float BiasOf(const Chunk& chunk, int slab, int second, int j) const {
    if (!kHasBias) return 0;
    const int pair = kHoldsQueries ? 4 * second + j / 2 : j;
    const uint32_t* words = chunk.bias[slab] + pair * Chunk::kPairWords;
    const uint32_t kept = !kHasKeptKeys ? 0 : kHoldsQueries ? chunk.kept[j / 2] : own_kept_[slab];
    const float2 both = kIsWide<Bias> ? WidePair(words[0], words[Chunk::kPairWords - 1], kept)
                                      : Unpack<Bias>(WithKeptKeys(words[0], kept));
    return (kHoldsQueries ? j % 2 : second) ? both.y : both.x;
  }

  INLINE void Hide(const Chunk& chunk, int slab, Logits& logits) const {
    uint32_t visible[2];
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const auto [begin, end] = reach_.Seen(slab, second);
      visible[second] = BitsBelow(end - chunk.column) & ~BitsBelow(begin - chunk.column);
    }
    if (chunk.asks_mask) {
      const Mask& mask = p_.mask;
      if (mask.bits.data) KeepSetBits(chunk, slab, visible);
      if (mask.ranges.data || mask.blocks.data) KeepAllowed(chunk.column, slab, visible);
      if (p_.ids.data) KeepEqualIds(chunk.column, slab, visible);
    }
    HideOtherColumns(logits, visible);
  }

  INLINE void KeepSetBits(const Chunk& chunk, int slab, uint32_t (&visible)[2]) const {
    const uint32_t* words = chunk.bits[slab];
    if constexpr (kHoldsQueries) {
      uint32_t pairs = 0;  // Of the two queries, for the even keys and for the odd ones.
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs |= (words[i] >> FirstRowOfLane() & 0x00030003) << 2 * i;
      visible[0] &= (pairs & 0x55) | (pairs >> 15 & 0xaa);
      visible[1] &= (pairs >> 1 & 0x55) | (pairs >> 16 & 0xaa);
    } else {
      const uint32_t both = words[0] >> chunk.column % kQueriesPerWord;
      visible[0] &= both, visible[1] &= both >> 16;
    }
  }

  INLINE void KeepAllowed(int column, int slab, uint32_t (&visible)[2]) const {
    const Mask& mask = p_.mask;
    MaskPlace at{0, 0, mask.ranges.IndexOf(head_), mask.blocks.IndexOf(head_)};
    const auto before = [](int keys) { return BitsBelow(keys); };
    if constexpr (kHoldsQueries) {
#pragma unroll
      for (int second = 0; second < 2; ++second) {
        at.query = Token(slab, second), at.key = column;
        visible[second] &= AllowedKeys<kLaneColumns>(mask, at, before);
      }
    } else {
#pragma unroll 1
      for (int j = 0; j < kLaneColumns; ++j) {
        at.query = column + j, at.key = Token(slab, 0);
        const uint32_t hidden = ~AllowedKeys<2>(mask, at, before);
        visible[0] &= ~((hidden & 1) << j), visible[1] &= ~((hidden >> 1 & 1) << j);
      }
    }
  }

  INLINE void KeepEqualIds(int column, int slab, uint32_t (&visible)[2]) const {
    const int32_t* ids = p_.ids.data + p_.heads.Quotient(head_) * p_.ids.stride;
    const int32_t *held = ids + (kHoldsQueries ? p_.kv_len : 0),
                  *passing = ids + (kHoldsQueries ? 0 : p_.kv_len);
    const int first = __ldg(held + min(Token(slab, 0), HeldLength(p_) - 1)),
              second = __ldg(held + min(Token(slab, 1), HeldLength(p_) - 1));
#pragma unroll
    for (int j = 0; j < kLaneColumns; ++j) {
      const int id = __ldg(passing + min(column + j, PassingLength(p_) - 1));
      if (id != first) visible[0] &= ~(1u << j);
      if (id != second) visible[1] &= ~(1u << j);
    }
  }

  const Params& p_;
  int token_, head_ = -1;
  WarpReach reach_;
  const char* bias_;
  const uint16_t *kept_keys_, *bits_;
  uint32_t own_kept_[kSlabs];
  float slope_ = 0;
  Seeds seeds_;
  uint32_t words_[kSlabs][2];
};

}  // namespace jax_fattn::portable

#endif  // XLA_FFI_KERNELS_SM80_SCORER_CUH_
