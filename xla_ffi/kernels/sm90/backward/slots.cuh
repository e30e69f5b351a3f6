// Where the gradients of a tile of keys go: to the results, or to slots that are summed later.
#pragma once

#include "xla_ffi/kernels/sm90/backward/words.cuh"

namespace jax_fattn::hopper::backward {

enum KeyResult { kDKey, kDValue };

// One vector for each key of a tile, in units of eight features.
struct KeyVectors {
  uint4* first;
  int stride;

  INLINE uint4* Of(int key) const { return first + int64_t{key} * stride; }
};

template <typename Item>
INLINE KeyVectors FinalVectors(const Params& p, KeyResult result, const Item& item) {
  const int64_t token = item.row * p.kv_len + item.first_key;
  const int words = result == kDKey ? kHeadWords : kValueWords;
  uint4* all = static_cast<uint4*>(result == kDKey ? p.dkey : p.dvalue);
  return {all + (token * p.kv_heads + item.kv_head) * words, p.kv_heads * words};
}

inline constexpr int kSlotWords = kHeadWords + kValueWords;  // The words of one key.

INLINE KeyVectors SlotVectors(const Params& p, KeyResult result, int slot) {
  uint4* all = reinterpret_cast<uint4*>(p.split_gradients);
  return {all + slot * kKeyTile * kSlotWords + result * kHeadWords, kSlotWords};
}

INLINE Slot SlotOfJob(const Params& p, const JobSplit& own) {
  const Strip strip = p.jobs.StripOf(own.index, 0);
  const int kv_head = strip.head / p.group, row = kv_head / p.kv_heads;
  const int first_key = strip.number * kStripTokens;
  const int keys = Clamp(p.sequences.Get(row, 0, kKeySide).length - first_key, 0, kKeyTile);
  return {row, kv_head % p.kv_heads, first_key, keys, own.split, own.splits};
}

// One block sums a slot's share. A tile has a block for each of its splits, and each sums a share
// of the keys.
INLINE void SumSlots(const Params& p, int index) {
  const Slot own = kHasMask ? SlotOfJob(p, p.jobs.splits[index]) : p.slots[index];
  const int words = own.keys * kSlotWords, end = words * (own.split + 1) / own.splits;
  for (int i = words * own.split / own.splits + threadIdx.x; i < end; i += kPassThreads) {
    const KeyResult result = i % kSlotWords < kHeadWords ? kDKey : kDValue;
    const int key = i / kSlotWords, word = i % kSlotWords - result * kHeadWords;
    float sums[8] = {};
#pragma unroll 4
    for (int split = 0; split < own.splits; ++split) {
      float features[8];
      Widen<Element>(__ldcs(SlotVectors(p, result, index - own.split + split).Of(key) + word),
                     features);
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] += features[j];
    }
    FinalVectors(p, result, own).Of(key)[word] = Narrow(sums);
  }
}

}  // namespace jax_fattn::hopper::backward
