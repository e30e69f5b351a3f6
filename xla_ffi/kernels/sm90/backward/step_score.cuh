// A step's score and dropout, on a lane's transposed logits.
#pragma once

#include "xla_ffi/kernels/sm90/backward/visibility.cuh"

namespace jax_fattn::hopper::backward {

// What lasts for a whole item.
struct ItemScore {
  int first_head;  // The first head of its row.
  int shift;       // A query's index over all rows, plus this, is its position less the first key.
  uint32_t kept[2];  // These are ones, if the lane's key is kept.
  Score score;

  INLINE void Read(const Params& p, const Shared& shared, int stage) {
    score =
        Score(p.score, kHasScales ? TracedScale(p.score, ReadAsWarp(shared.items[stage].row)) : 1);
    if constexpr (kHasKeptKeys) {
      // Transposed, each row of a quarter has one key in all its columns.
      uint32_t words[4];
      LdmatrixTrans(
          SharedAddress(shared.kept_keys, stage) + 2 * FirstKeyOfWarp() + Lane() / 8 % 2 * 16,
          words);
      kept[0] = words[0], kept[1] = words[1];
    }
    if constexpr (kHasSlopes) {
      const int row = ReadAsWarp(shared.items[stage].row),
                key = ReadAsWarp(shared.items[stage].first_key);
      const Sequences& all = p.sequences;
      const int index = all.IndexAt(row, key, kKeySide);
      first_head = row * p.heads();
      shift =
          Uniform(p.score.Shift(all.Get(row, index, kQuerySide), all.Get(row, index, kKeySide)) -
                  row * p.q_len - key);
    }
  }
};

class StepScore {
 public:
  // It is the score in the current step.
  INLINE StepScore(const Params& p, const Shared& shared, const PipelineStates& states,
                   const ItemScore& item)
      : p_(p), item_(item) {
    if (kHasScoreMod) place_ = PlaceOfLane(p, shared, states);
#ifdef BIAS
    const BiasTile tile = shared.bias[states.bias.stage()];
    if constexpr (kIsWide<Bias>) {
      address_ = tile.WordAddress(kBiasHasLines * ColumnOfLane(0), KeyOfLane(0) / 4) +
                 KeyOfLane(0) % 4 * 4;
    } else {
      address_ = tile.WordAddress(kBiasHasLines * (Lane() / 16 * 8 + Lane() % 8),
                                  FirstKeyOfWarp() / 8 + Lane() / 8 % 2);
    }
#endif
    if constexpr (kHasSlopes) {
      slope_ = LoadNow(p.score.slopes + item.first_head + ReadAsWarp(states.step().head));
      distance_ =
          ReadAsWarp(states.step().first_query) + item.shift + ColumnOfLane(0) - KeyOfLane(0);
    }
  }

  // Makes the logits of the `step`-th 16 queries.
  INLINE void Apply(int step, const Logits& dots, Logit (&logits)[8]) const {
    constexpr int kLineBytes = kBiasHasLines * kRowBytes;
    uint32_t words[4];
    if (kBytesOf<Bias> == 2) LdmatrixTrans(address_ + step * 16 * kLineBytes, words);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int second = i / 2 % 2, odd = i % 2, query = 16 * step + i / 4 * 8 + odd;
      float bias = 0;
      if constexpr (kIsWide<Bias>) {
        const uint32_t swizzled = address_ ^ second * 32 ^ kBiasHasLines * odd * 16;
        bias = __uint_as_float(
            WithKeptKeys(LoadInteger(swizzled + query * kLineBytes), item_.kept[second]));
      } else if constexpr (kHasBias) {
        const float2 pair = Unpack<Bias>(WithKeptKeys(words[i / 2], item_.kept[second]));
        bias = odd ? pair.y : pair.x;
      }
      logits[i] = item_.score.Of(dots[8 * step + i], bias, slope_, distance_ + (query - 8 * second),
                                 place_.At(p_.score.mod, second, 4 * step + i / 4 * 2 + odd));
    }
  }

  INLINE void Apply(Logits& dots) const {
#pragma unroll
    for (int step = 0; step < kQueryTile / 16; ++step) {
      Logit logits[8];
      Apply(step, dots, logits);
#pragma unroll
      for (int i = 0; i < 8; ++i) dots[8 * step + i] = logits[i].value;
    }
  }

 private:
  const Params& p_;
  const ItemScore& item_;
  Place place_;
  uint32_t address_;
  float slope_ = 0, distance_ = 0;  // The second is of the lane's first query and key.
};

// Zeroes the dropped weights, or makes their gradient that of the probabilities and subtracts
// delta, or both. `records` is the address of the step's.
INLINE void DropInStep(const Params& p, uint32_t records, int first_key, Fragments* P, Logits* dP) {
  uint32_t seeds[2];
  LoadWord(records + OFFSET_OF(DropRecord, seeds), seeds);
  const uint32_t own[] = {DropoutWord({seeds[0], seeds[1]}, kKeySide, first_key + KeyOfLane(0)),
                          DropoutWord({seeds[0], seeds[1]}, kKeySide, first_key + KeyOfLane(1))};
#pragma unroll
  for (int j = 0; j < kQueryTile / 4; ++j) {
    uint32_t record[2];
    LoadWord(records + ColumnOfLane(j) * sizeof(DropRecord), record);
    const float delta = __uint_as_float(record[0]);
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int i = ElementOf(second, j);
      const bool is_kept = p.dropout.Keeps(own[second], record[1]);
      if (P && !is_kept) ZeroP<Element>(*P, i);
      if (dP) (*dP)[i] = LessDelta(p.dropout, is_kept, (*dP)[i], delta);
    }
  }
}

}  // namespace jax_fattn::hopper::backward
