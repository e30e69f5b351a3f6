// Transposes a block of values, since 8-bit products need the axis that they sum to be contiguous.
// Values of 16 bits become e4m3 on the way. A key that takes no part leaves zeros.
#pragma once

#include "xla_ffi/kernels/attention/config.cuh"
#include "xla_ffi/kernels/common/memory.cuh"
#include "xla_ffi/kernels/sm90/eight_bits/documents.cuh"

namespace jax_fattn::hopper::eight_bits {

// A thread has eight features of sixteen keys.
class ValueBlock {
  static constexpr int kKeys = 16, kKeyLanes = VALUE_SIZE / 8, kBytes = kBytesOf<Element>;
  static constexpr int kGreatestPower =
      7;  // A scale brings its largest value to this power of two.
  // A value that lies more powers of two below its block's largest would lose its smaller features.
  static constexpr int kSharedPowers = 6;
  static constexpr int kNotFinite = 255;

 public:
  INLINE explicit ValueBlock(const Params& p)
      : p_(p), block_(p, blockIdx.x), first_key_(threadIdx.x / kKeyLanes * kKeys) {}

  INLINE void Run() {
    const Row row(p_, block_.row);
    if (!block_.Meets(row.keys())) return;
    const int key = block_.first() + first_key_;
    const int64_t key_bytes = p_.kv_heads * VALUE_SIZE * kBytes;
    const char* const first = p_.value + (int64_t{block_.row} * p_.kv_len + key) * key_bytes +
                              (block_.kv_head * VALUE_SIZE + FirstFeature()) * kBytes;
#pragma unroll
    for (int i = 0; i < kKeys; ++i)
      LoadIf(row.IdOf(kKeySide, key + i) >= 0, first + i * key_bytes, words_[i]);
#if HAS_INT8_LOGITS
    Narrow(row);
#else
    Store([&](int key, int feature) {
      return __byte_perm(words_[key][feature / 4], words_[key + 1][feature / 4],
                         0x40 + feature % 4 * 0x11);
    });
#endif
  }

 private:
  INLINE static int FirstFeature() { return threadIdx.x % kKeyLanes * 8; }

  // `pair(key, feature)` gives the bytes of that key and the next, in its low half.
  template <typename Pair>
  INLINE void Store(const Pair& pair) const {
    char* const to =
        p_.fp8_values +
        (block_.Line(p_) * p_.KeyBlocks() + block_.number) * (VALUE_SIZE * kBlockKeys) +
        FirstFeature() * kBlockKeys + first_key_;
#pragma unroll
    for (int feature = 0; feature < 8; ++feature) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        words[i] = __byte_perm(pair(2 * i, feature), pair(2 * i + 8, feature), 0x5410);
      StoreIf(true, reinterpret_cast<uint4*>(to + feature * kBlockKeys), words);
    }
  }

#if HAS_INT8_LOGITS
  // Gives the biased exponent that a key's largest feature has in float32, and 0 for all zeros.
  INLINE int PowerOf(int key) const {
    uint32_t peaks = 0;
#pragma unroll
    for (uint32_t word : words_[key]) peaks = __vmaxu2(peaks, word & 0x7fff7fff);
    uint32_t peak = max(peaks & 0xffff, peaks >> 16);
#pragma unroll
    for (int bit = 1; bit < kKeyLanes; bit *= 2) peak = max(peak, __shfl_xor_sync(~0u, peak, bit));
    return __float_as_uint(Unpack<Element>(peak).x) >> 23 & kNotFinite;
  }

  // The keys share a scale, unless their sizes are far apart or they lie in several documents.
  INLINE void Narrow(const Row& row) const {
    __shared__ int powers[kBlockKeys];
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const int power = PowerOf(i);
      if (FirstFeature() == 0) powers[first_key_ + i] = power;
    }
    __syncthreads();
    int greatest = 0, least = kNotFinite;
#pragma unroll
    for (int key = Lane(); key < kBlockKeys; key += 32)
      greatest = max(greatest, powers[key]),
      least = min(least, powers[key] ? powers[key] : kNotFinite);
    greatest = __reduce_max_sync(~0u, greatest), least = __reduce_min_sync(~0u, least);
    const bool is_shared =
        greatest - least <= kSharedPowers && greatest < kNotFinite && !block_.IsMixed(p_, row);
    // This is the biased exponent of a key's scale.
    const auto exponent = [&](int key) {
      const int power = is_shared ? greatest : powers[key];
      return power == kNotFinite ? power : max(power - kGreatestPower, 1);
    };
    for (int key = threadIdx.x; key < kBlockKeys; key += VALUE_SIZE) {
      const int own = exponent(key);
      ScaleRecord& record = block_.RecordOf(p_, key);
      record.value_powers[PlaceOfKey(key % kRecordKeys)] =
          own == kNotFinite ? __uint_as_float(~0u) : own - 127;
      if (key % kRecordKeys == 0) record.of_values = is_shared ? __uint_as_float(own << 23) : 0;
    }
    // A value that is not finite leaves zeros, and its scale tells those who see it.
    float factors[kKeys];
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const int own = exponent(first_key_ + i);
      factors[i] = own == kNotFinite ? 0 : __uint_as_float((254 - own) << 23);
    }
    Store([&](int key, int feature) {
      const auto scaled = [&](int i) {
        const float2 pair = Unpack<Element>(factors[i] ? words_[i][feature / 2] : 0);
        return (feature % 2 ? pair.y : pair.x) * factors[i];
      };
      return Pack<E4M3>(scaled(key), scaled(key + 1));
    });
  }
#endif

  const Params& p_;
  const KeyBlock block_;
  const int first_key_;  // It counts within the block.
  uint32_t words_[kKeys][2 * kBytes];
};

}  // namespace jax_fattn::hopper::eight_bits
