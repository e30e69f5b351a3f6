// A variant's tiles of keys and values, and their way to shared memory.
#pragma once

#include "xla_ffi/kernels/decoding/gather.cuh"
#include "xla_ffi/kernels/sm80/decode/params.h"

namespace jax_fattn::portable::decode {

inline constexpr Tiling kTiling = {WARPS, SHARERS, KEY_TILE, STAGES, BLOCKS};
inline constexpr int kSharers = kTiling.sharers, kThreads = kTiling.threads();
inline constexpr Memory kMemory(kTiling, HEAD_SIZE, VALUE_SIZE, kBytesOf<Stored>, kSharesPool);

INLINE uint32_t MemoryAddress() {
  extern __shared__ __align__(16) char memory[];
  return SharedAddress(memory);
}

INLINE int Sharer() { return kSharers > 1 ? Uniform(threadIdx.x / 32 / kUnitWarps) : 0; }

struct Tile {
  INLINE explicit Tile(int stage)
      : keys(MemoryAddress() + stage * kMemory.stage),
        values(keys + !kSharesPool * kKeyTile * kMemory.key_pitch) {}

  uint32_t keys, values;
};

// Copies an item's tiles one after another. Keys outside its run are never read: they may hold NaN.
class Gatherer {
 public:
  INLINE Gatherer(const Params& p, const Item& item)
      : p_(p), item_(item), lookup_(p, item), policy_(CachePolicy(item.has_sole_reader)) {
    LookUp();
  }

  // After the last tile it commits an empty group.
  INLINE void CopyNext(const Tile& to) {
    if (first_ < item_.tiles * kKeyTile) {
      int tokens[kKeyTile / 32];
#pragma unroll
      for (int i = 0; i < kKeyTile / 32; ++i) {
        const int key = first_ + 32 * i + Lane();
        tokens[i] = key < item_.keys ? lookup_.TokenOf(item_.first_key + key, entries_[i]) : -1;
      }
      first_ += kKeyTile, LookUp();
      Copy<kKeyBytes, kMemory.own_head>(to.keys, kMemory.key_pitch, p_.key, tokens);
      if (!kSharesPool)
        Copy<kValueBytes, kMemory.own_value>(to.values, kMemory.value_pitch, p_.value, tokens);
    }
    CpAsyncCommit();
  }

 private:
  INLINE void LookUp() {
#pragma unroll
    for (int i = 0; i < kKeyTile / 32; ++i)
      entries_[i] = lookup_.EntryOf(item_.first_key + first_ + 32 * i + Lane());
  }

  // Each lane has the tokens of one row in 32, and a few lanes copy each row.
  template <int kBytes, int kOwnFeatures>
  INLINE void Copy(uint32_t to, int pitch, const char* pool,
                   const int (&tokens)[kKeyTile / 32]) const {
    constexpr int kWords = kSharers * kOwnFeatures * kBytesOf<Stored> / 16;
    constexpr int kLanes = kWords > 4 || kThreads > 128 ? 8 : 4, kAtOnce = kThreads / kLanes;
    static_assert(32 % kAtOnce == 0);
    const int own_row = threadIdx.x / kLanes, word = threadIdx.x % kLanes;
    pool += item_.kv_head * kBytes + 16 * word, to += own_row * pitch + 16 * word;
    asm volatile("" : "+l"(pool));  // Or the compiler would add the terms for every row.
    const uint32_t stride = p_.kv_heads * kBytes;
#pragma unroll
    for (int row = 0; row < kKeyTile; row += kAtOnce) {
      const int token = __shfl_sync(~0u, tokens[row / 32], row % 32 + own_row);
      const char* const vector = pool + uint64_t{stride} * uint32_t(token);
#pragma unroll
      for (int i = 0; i < kWords; i += kLanes) {
        if (i + kLanes <= kWords || i + word < kWords)
          CopyWord<kBytes, kLanes>(to + row * pitch + 16 * i, vector + 16 * i, i, word, token >= 0,
                                   policy_);
      }
    }
  }

  const Params& p_;
  const Item& item_;
  const Lookup lookup_;
  const uint64_t policy_;
  int first_ = 0, entries_[kKeyTile / 32];
};

}  // namespace jax_fattn::portable::decode
