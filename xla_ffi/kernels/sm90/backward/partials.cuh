// Where the gradients of a tile of keys go: to the results, or to partials that are summed later.
#ifndef XLA_FFI_KERNELS_SM90_BACKWARD_PARTIALS_CUH_
#define XLA_FFI_KERNELS_SM90_BACKWARD_PARTIALS_CUH_

#include "xla_ffi/kernels/sm90/backward/words.cuh"

namespace jax_fattn::hopper {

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

inline constexpr int kPartialWords = kHeadWords + kValueWords;  // Of one key.

INLINE KeyVectors PartialVectors(const Params& p, KeyResult result, int partial) {
  uint4* all = reinterpret_cast<uint4*>(p.partial_gradients);
  return {all + partial * kKeyTile * kPartialWords + result * kHeadWords, kPartialWords};
}

INLINE Partial PartialOfJob(const Params& p, const JobPart& own) {
  const Strip strip = p.jobs.StripOf(own.index, 0);
  const int kv_head = strip.head / p.group, row = kv_head / p.kv_heads;
  const int first_key = strip.number * kStripTokens;
  const int keys = Clamp(p.sequences.Get(row, 0, kKeySide).length - first_key, 0, kKeyTile);
  return {row, kv_head % p.kv_heads, first_key, keys, own.part, own.parts};
}

// One block's job. A tile has a block for each of its parts, and each sums a share of the keys.
INLINE void SumPartials(const Params& p, int index) {
  const Partial own = kHasMask ? PartialOfJob(p, p.jobs.parts[index]) : p.partials[index];
  const int words = own.keys * kPartialWords, end = words * (own.part + 1) / own.parts;
  for (int i = words * own.part / own.parts + threadIdx.x; i < end; i += kPassThreads) {
    const KeyResult result = i % kPartialWords < kHeadWords ? kDKey : kDValue;
    const int key = i / kPartialWords, word = i % kPartialWords - result * kHeadWords;
    float sums[8] = {};
#pragma unroll 4
    for (int part = 0; part < own.parts; ++part) {
      float features[8];
      Widen<Element>(__ldcs(PartialVectors(p, result, index - own.part + part).Of(key) + word),
                     features);
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] += features[j];
    }
    FinalVectors(p, result, own).Of(key)[word] = Narrow(sums);
  }
}

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_KERNELS_SM90_BACKWARD_PARTIALS_CUH_
