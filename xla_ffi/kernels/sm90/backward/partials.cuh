// Where the gradients of a tile of keys go: to the results, or to partials that are summed later.
#ifndef XLA_FFI_KERNELS_SM90_BACKWARD_PARTIALS_CUH_
#define XLA_FFI_KERNELS_SM90_BACKWARD_PARTIALS_CUH_

#include "xla_ffi/kernels/common/ptx.cuh"
#include "xla_ffi/kernels/sm90/backward/params.h"

namespace jax_fattn::hopper {

enum KeyResult { kDKey, kDValue };

// One vector for each key of a tile, in units of eight features.
struct KeyVectors {
  uint4* first;
  int stride;

  INLINE uint4* Of(int key) const { return first + int64_t{key} * stride; }
};

template <int kHeadSize, typename Item>
INLINE KeyVectors FinalVectors(const Params& p, KeyResult result, const Item& item) {
  const int64_t token = item.row * p.kv_len + item.first_key;
  uint4* all = static_cast<uint4*>(result == kDKey ? p.dkey : p.dvalue);
  return {all + (token * p.kv_heads + item.kv_head) * (kHeadSize / 8),
          p.kv_heads * (kHeadSize / 8)};
}

template <int kHeadSize>
INLINE KeyVectors PartialVectors(const Params& p, KeyResult result, int partial) {
  uint4* all = reinterpret_cast<uint4*>(p.partial_gradients);
  return {all + (2 * partial + result) * kKeyTile * (kHeadSize / 8), kHeadSize / 8};
}

INLINE Partial PartialOfJob(const Params& p, const JobPart& own) {
  const Strip strip = p.jobs.StripOf(own.index, 0);
  const int kv_head = strip.head / p.group, row = kv_head / p.kv_heads;
  const int first_key = strip.number * kStripTokens;
  const int keys = Clamp(p.sequences.Get(row, 0, kKeySide).length - first_key, 0, kKeyTile);
  return {row, kv_head % p.kv_heads, first_key, keys, own.part, own.parts};
}

// One block's job. A tile has a block for each of its parts, and each sums a share of the keys.
template <typename T, int kHeadSize>
INLINE void SumPartials(const Params& p, int index) {
  constexpr int kWords = kHeadSize / 8;
  const Partial own = p.partials ? p.partials[index] : PartialOfJob(p, p.jobs.parts[index]);
  const int begin = own.keys * own.part / own.parts, end = own.keys * (own.part + 1) / own.parts;
  for (int i = 2 * kWords * begin + threadIdx.x; i < 2 * kWords * end; i += kPassThreads) {
    const int word = i % kWords, key = i / kWords / 2;
    const KeyResult result = i / kWords % 2 ? kDValue : kDKey;
    float2 sums[4] = {};
#pragma unroll 4
    for (int part = 0; part < own.parts; ++part) {
      const uint4 x =
          __ldcs(PartialVectors<kHeadSize>(p, result, index - own.part + part).Of(key) + word);
      const uint32_t pairs[] = {x.x, x.y, x.z, x.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = Unpack<T>(pairs[j]);
        sums[j].x += pair.x, sums[j].y += pair.y;
      }
    }
    const auto packed = [&](int j) { return Pack<T>(sums[j].x, sums[j].y); };
    FinalVectors<kHeadSize>(p, result, own).Of(key)[word] = {packed(0), packed(1), packed(2),
                                                             packed(3)};
  }
}

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_KERNELS_SM90_BACKWARD_PARTIALS_CUH_
