// The score, the masks and dropout for a lane's two queries, which may be of different heads and
// rows. Each lane reads its own words of the bias and the mask, while the vectors are on their way.
#pragma once

#include "xla_ffi/kernels/attention/mask.cuh"
#include "xla_ffi/kernels/sm80/short/seats.cuh"

namespace jax_fattn::portable {

class SeatScorer {
  static constexpr int kBiasWords =
      kIsWide<Bias> ? 2 : 1;  // A lane's columns of a chunk fill them.

 public:
  INLINE SeatScorer(const Params& p, const Seat (&seats)[2]) : p_(p), seats_(seats) {
#pragma unroll
    for (int second = 0; second < 2; ++second) Read(second);
    if (kSharesTile) return;
    seen_by_all_ = {__reduce_max_sync(~0u, max(seats[0].seen.begin, seats[1].seen.begin)),
                    __reduce_min_sync(~0u, min(seats[0].seen.end, seats[1].seen.end))};
  }

  // Call this before the first chunk, once the words have had time to arrive.
  INLINE void Settle() {
    if (!HasNarrowUnits(p_)) return;
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      if (kAsksMask) Repeat<2>(bits_[0][second]);
      if constexpr (kHasBias)
        Repeat<kBytesOf<Bias>>(reinterpret_cast<uint32_t (&)[4 * kBiasWords]>(bias_[0][second]));
    }
  }

  INLINE const Score& score(int second) const { return scores_[second]; }

  // ALiBi's, from a query to the lane's first column of a chunk.
  INLINE float Distance(int chunk, int second) const {
    return seats_[second].position - KeyAt(chunk, second);
  }

  // Only a forward asks which rows are `shown`.
  INLINE void Finish(int chunk, Logits& logits, Logits& derivatives,
                     ShownQueries* shown = nullptr) const {
    Logits bias = {};
#pragma unroll
    for (int second = 0; second < 2; ++second) {
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j) {
        const int i = ElementOf(second, j);
        if (kHasBias) bias[i] = BiasAt(chunk, second, j);
        const Logit logit =
            scores_[second].Of(logits[i], bias[i], slopes_[second], Distance(chunk, second) - j);
        logits[i] = IsMasked(chunk, second, j) ? -Infinity() : logit.value,
        derivatives[i] = logit.derivative;
      }
    }
    const int first = chunk * kChunkTokens;
    if (kSharesTile || first < seen_by_all_.begin || first + kChunkTokens > seen_by_all_.end)
      HideOtherColumns(logits, {InReach(chunk, 0), InReach(chunk, 1)});
    if (!kHasBias || !shown || !shown->MayGrow({seats_[0].is_query_live, seats_[1].is_query_live}))
      return;
    const uint32_t visible[] = {Visible(chunk, 0), Visible(chunk, 1)};
    shown->Look(visible, [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 2 * kLaneColumns; ++i) visit(i, bias[i]);
    });
  }

  // A bit for each of the lane's elements of a chunk that dropout keeps.
  INLINE uint32_t Kept(int chunk) const {
    if (!kHasDropout) return ~0u;
    uint32_t kept = 0;
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const uint32_t own = DropoutWord(seeds_[second], kQuerySide, seats_[second].token);
      // If the eight queries of a warp's half have one head, they share its words.
      const bool has_one_head = p_.group.value == 1 && !HasNarrowUnits(p_);
      const uint32_t shared =
          DropoutWord(seeds_[second], kKeySide, KeyAt(chunk, second) + Lane() / 4);
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j) {
        const uint32_t word = has_one_head
                                  ? __shfl_sync(~0u, shared, 4 * j + Lane() % 4)
                                  : DropoutWord(seeds_[second], kKeySide, KeyAt(chunk, second) + j);
        kept |= p_.dropout.Keeps(own, word) << ElementOf(second, j);
      }
    }
    return kept;
  }

 private:
  // The key in the lane's first column of a chunk. It lies outside the row if it is another unit's.
  INLINE int KeyAt(int chunk, int second) const {
    return chunk * kChunkTokens + FirstColumnOfLane() - seats_[second].first_key_seat;
  }

  INLINE uint32_t InReach(int chunk, int second) const {
    const auto [begin, end] = seats_[second].seen;
    const int key = KeyAt(chunk, second);
    return BitsBelow(end - key) & ~BitsBelow(begin - key) & 0xff;
  }

  INLINE void Read(int second) {
    const Seat& seat = seats_[second];
    scores_[second] = Score(p_.score, TracedScale(p_.score, seat.row));
    slopes_[second] = kHasSlopes ? __ldg(p_.score.slopes + seat.head) : 0;
    if (kHasDropout) seeds_[second] = p_.dropout.seeds[seat.head];
    const Matrices<char>& bias = p_.score.bias;
    const Matrices<uint16_t>& bits = p_.mask.bits;
    if (second == 0 || seat.head != seats_[0].head) {
      if (kHasBias) bias_matrix_ = bias.IndexOf(seat.head);
      if (kAsksMask) bits_matrix_ = bits.IndexOf(seat.head);
    }
    const char* bias_line = kHasBias ? bias.Line(bias_matrix_, seat.token) : nullptr;
    const uint16_t* bits_line =
        kAsksMask ? bits.Line(bits_matrix_, seat.token / kQueriesPerWord) : nullptr;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int first = KeyAt(chunk, second), key = kSharesTile ? max(first, 0) : first;
      const bool is_read = first < seat.seen.end && first + kLaneColumns > seat.seen.begin;
      if (kAsksMask) LoadIf(is_read, bits_line + key, bits_[chunk][second]);
#pragma unroll
      for (int i = 0; i < kHasBias * kBiasWords; ++i)
        LoadIf(is_read, bias_line + key * kBytesOf<Bias> + 16 * i, bias_[chunk][second][i]);
    }
  }

  // The lane has read a narrow unit's keys into its first columns. This repeats them in the others.
  template <int kBytes, int kWords>
  INLINE void Repeat(uint32_t (&words)[kWords]) const {
    const int bytes = kBytes << p_.seating.shift;
    if (kBytes == 2 && bytes == 2) words[0] = __byte_perm(words[0], 0, 0x1010);
#pragma unroll
    for (int i = 1; i < kWords; ++i) {
      const int half = i < 2 ? 1 : i < 4 ? 2 : 4;
      if (bytes <= 4 * half) words[i] = words[i - half];
    }
  }

  INLINE bool IsMasked(int chunk, int second, int j) const {
    const uint32_t own = 1 << seats_[second].token % kQueriesPerWord;
    return kAsksMask && !(bits_[chunk][second][j / 2] & own << j % 2 * kQueriesPerWord);
  }

  INLINE uint32_t Visible(int chunk, int second) const {
    if (!kAsksMask) return InReach(chunk, second);
    uint32_t pairs = 0;  // The even keys' bits are in the low half, and the odd ones' in the high.
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs |= (bits_[chunk][second][i] >> seats_[second].token % kQueriesPerWord & 0x10001)
               << 2 * i;
    return InReach(chunk, second) & (pairs | pairs >> 15);
  }

  INLINE float BiasAt(int chunk, int second, int j) const {
    const auto& words = bias_[chunk][second];
    if constexpr (kIsWide<Bias>) {
      return __uint_as_float(words[j / 4][j % 4]);
    } else {
      const float2 pair = Unpack<Bias>(words[0][j / 2]);
      return j % 2 ? pair.y : pair.x;
    }
  }

  const Params& p_;
  const Seat (&seats_)[2];
  Range seen_by_all_;  // All the warp's queries see these keys, going by the lengths and the band.
  int bias_matrix_, bits_matrix_;
  Score scores_[2];
  float slopes_[2];
  Seeds seeds_[2];
  uint32_t bits_[kChunks][2][4], bias_[kChunks][2][kBiasWords][4];
};

}  // namespace jax_fattn::portable
