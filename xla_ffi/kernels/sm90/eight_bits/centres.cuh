// Finds each document's frame, from a sample of its keys and queries.
//
// Its centre is about the mean of its keys. Subtracting any vector from them all leaves the softmax
// as it is. So does its balance, which moves powers of two between a feature's queries and keys.
#pragma once

#include "xla_ffi/kernels/attention/config.cuh"
#include "xla_ffi/kernels/common/memory.cuh"
#include "xla_ffi/kernels/sm90/eight_bits/documents.cuh"

namespace jax_fattn::hopper::eight_bits {

// A whole block has one. A few neighbouring lanes hold a vector, each a part of it.
class FrameFinder {
  static constexpr int kLaneFeatures = 16, kLanes = HEAD_SIZE / kLaneFeatures;
  using Part = float[kLaneFeatures];
  using Vector = float[HEAD_SIZE];
  // The sample has all of so many tokens at each end, since a causal query may see no others.
  static constexpr int kAtEachEnd = 16, kStride = 16, kUsualSamples = 256;
  static constexpr int kAtOnce = kCentreThreads / kLanes, kWarps = kCentreThreads / 32;

 public:
  INLINE FrameFinder(const Params& p, int row, int kv_head, int id)
      : p_(p), row_(p, row), index_(row), kv_head_(kv_head), id_(id), keys_(row_.KeysWith(id)) {}

  INLINE void Run() const {
    __shared__ Vector centre, of_queries, of_keys;
    // A query may see only keys that are unlike the rest, as those before a causal row's padding
    // are. If the mean would make them longer, their own mean is tried, and then none.
    Average(kKeySide, centre, [](Part&, float) { return true; });
    if (SpreadAndHarm(centre, of_keys)) {
      Average(kKeySide, centre, [&](Part& key, float norm) {
        Part centred;
        return Centre(key, centre, centred) > kHarmful * norm;
      });
      if (SpreadAndHarm(centre, of_keys)) {
        if (threadIdx.x < HEAD_SIZE) centre[threadIdx.x] = 0;
        __syncthreads();
        SpreadAndHarm(centre, of_keys);
      }
    }
    Average(kQuerySide, of_queries, [](Part& query, float norm) { return Share(query, norm); });
    if (threadIdx.x < 32) Store(centre, of_queries, of_keys);
    __syncthreads();
  }

 private:
  // These bound the growth of a key's squared norm. A few may grow, since sinks can be short.
  static constexpr float kHarmful = 1.5f * 1.5f, kRuinous = 64 * 64;
  static constexpr int kMostHarmed = 4;

  // Finds the features' shares in the centred keys, and says whether the centre does harm.
  INLINE bool SpreadAndHarm(const Vector& centre, Vector& shares) const {
    __shared__ int harmed;
    if (threadIdx.x == 0) harmed = 0;
    __syncthreads();
    Average(kKeySide, shares, [&](Part& key, float norm) {
      const float centred = Centre(key, centre, key);
      if (Lane() % kLanes == 0 && norm > 0 && !(centred <= kHarmful * norm))
        atomicAdd(&harmed, centred <= kRuinous * norm ? 1 : kMostHarmed + 1);
      return Share(key, centred);
    });
    return __syncthreads_or(harmed > kMostHarmed);
  }

  // A logit's error grows with the norms of its query and key. A balance is kept only where it
  // shrinks their product much, since a key outside the sample may be large in any feature.
  INLINE void Store(const Vector& centre, const Vector& of_queries, const Vector& of_keys) const {
    constexpr float kLeastShare = 0.25f, kLeastGain = 3;
    constexpr int kEven = kBalanceRange / 2;
    int powers[HEAD_SIZE / 32];
    float queries = 0, keys = 0;
#pragma unroll
    for (int i = 0; i < HEAD_SIZE / 32; ++i) {
      const float query = of_queries[32 * i + Lane()], key = of_keys[32 * i + Lane()];
      const int power = __float2int_rn(__log2f((key + kLeastShare) / (query + kLeastShare)) / 4);
      powers[i] = min(max(power, -kEven), kEven);
      queries += ldexpf(query, 2 * powers[i]), keys += ldexpf(key, -2 * powers[i]);
    }
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2)
      queries += __shfl_xor_sync(~0u, queries, bit), keys += __shfl_xor_sync(~0u, keys, bit);
    const bool pays = queries * keys > 0 && kLeastGain * queries * keys < HEAD_SIZE * HEAD_SIZE;
    char* const frame = row_.FrameOf(keys_, kv_head_);
#pragma unroll
    for (int i = 0; i < HEAD_SIZE / 32; ++i) {
      const int feature = 32 * i + Lane();
      reinterpret_cast<uint16_t*>(frame)[feature] = Pack<Element>(centre[feature], 0);
      frame[2 * HEAD_SIZE + feature] = kEven + (pays ? powers[i] : 0);
    }
  }

  INLINE static float SquaredNorm(const Part& part) {
    float norm = 0;
#pragma unroll
    for (float x : part) norm = fmaf(x, x, norm);
#pragma unroll
    for (int bit = 1; bit < kLanes; bit *= 2) norm += __shfl_xor_sync(~0u, norm, bit);
    return norm;
  }

  // Gives the squared norm of `centred`.
  INLINE static float Centre(const Part& key, const Vector& centre, Part& centred) {
#pragma unroll
    for (int i = 0; i < kLaneFeatures; ++i)
      centred[i] = key[i] - centre[Lane() % kLanes * kLaneFeatures + i];
    return SquaredNorm(centred);
  }

  // Turns features into their squares over the mean square, so that no vector outweighs another.
  INLINE static bool Share(Part& part, float norm) {
    const float factor = __fdividef(HEAD_SIZE, norm);
#pragma unroll
    for (float& x : part) x = x * x * factor;
    return IsUsable(norm);
  }

  INLINE static bool IsUsable(float norm) { return norm > 0x1p-110f && norm < 0x1p120f; }

  // Takes the mean of the samples for which `take(part, squared norm)` holds. That may change the
  // part. Zeros would only dilute the mean, and what is not finite would spread.
  template <typename Take>
  INLINE void Average(int side, Vector& mean, const Take& take) const {
    __shared__ Vector sums[kWarps];
    __shared__ int counts[kWarps];
    Part sum = {};
    int count = 0;
    ForEachSample(side, [&](Part& part) {
      const float norm = SquaredNorm(part);
      if (!take(part, IsUsable(norm) ? norm : 0) || !IsUsable(norm)) return;
      count += Lane() % kLanes == 0;
#pragma unroll
      for (int i = 0; i < kLaneFeatures; ++i) sum[i] += part[i];
    });
#pragma unroll
    for (int i = 0; i < kLaneFeatures; ++i) {
#pragma unroll
      for (int bit = kLanes; bit < 32; bit *= 2) sum[i] += __shfl_xor_sync(~0u, sum[i], bit);
      if (Lane() < kLanes) sums[threadIdx.x / 32][Lane() * kLaneFeatures + i] = sum[i];
    }
    count = __reduce_add_sync(~0u, count);
    if (Lane() == 0) counts[threadIdx.x / 32] = count;
    __syncthreads();
    if (threadIdx.x < HEAD_SIZE) {
      float total = 0;
      for (const Vector& of_warp : sums) total += of_warp[threadIdx.x];
      mean[threadIdx.x] = __fdividef(total, max(__reduce_add_sync(~0u, counts[Lane()]), 1));
    }
    __syncthreads();
  }

  template <typename Visit>
  INLINE void ForEachSample(int side, const Visit& visit) const {
    const bool is_key = side == kKeySide;
    // In a square call, a document's queries are most likely where its keys are.
    const Range range =
        is_key || (p_.ids.data && p_.q_len == p_.kv_len) ? keys_ : Range{0, row_.queries()};
    const int tokens = range.end - range.begin, at_ends = min(tokens, 2 * kAtEachEnd);
    // A mask may leave few keys anywhere.
    const int stride = is_key && p_.seen_keys.data
                           ? kStride
                           : max(kStride, CeilDiv(tokens, kUsualSamples - 2 * kAtEachEnd));
    const int samples = at_ends + CeilDiv(tokens - at_ends, stride);
#pragma unroll 2
    for (int first = 0; first < samples; first += kAtOnce) {
      const int sample = first + threadIdx.x / kLanes;
      int token = sample < kAtEachEnd ? range.begin + sample
                  : sample < at_ends  ? range.end - at_ends + sample
                                      : range.begin + kAtEachEnd + (sample - at_ends) * stride;
      const int end = sample >= samples ? token : token + (sample < at_ends ? 1 : kStride);
      while (token < end && row_.IdOf(side, token) != id_) ++token;
      const int64_t vector =
          is_key ? (index_ * p_.kv_len + token) * p_.kv_heads + kv_head_
                 : ((index_ * p_.q_len + token) * p_.kv_heads + kv_head_) * p_.group +
                       p_.by_group.Remainder(sample);
      const char* const own =
          (is_key ? p_.key : p_.query) + 2 * (vector * HEAD_SIZE + Lane() % kLanes * kLaneFeatures);
      Part part;
#pragma unroll
      for (int i = 0; i < kLaneFeatures; i += 8) {
        uint32_t words[4];
        LoadIf(token < end, own + 2 * i, words);
        Widen<Element>({words[0], words[1], words[2], words[3]},
                       reinterpret_cast<float (&)[8]>(part[i]));
      }
      visit(part);
    }
  }

  const Params& p_;
  const Row row_;
  const int64_t index_;
  const int kv_head_, id_;
  const Range keys_;
};

INLINE void FindCentres(const Params& p) {
  const int kv_head = blockIdx.x % p.kv_heads, chunk = blockIdx.x / p.kv_heads % p.CentreChunks();
  const int row = blockIdx.x / p.kv_heads / p.CentreChunks();
  __shared__ int ids[kChunkKeys], count;
  if (threadIdx.x == 0) ids[0] = 0, count = !p.ids.data;
  __syncthreads();
  if (p.ids.data && threadIdx.x < kChunkKeys) {
    const Row own(p, row);
    const int key = chunk * kChunkKeys + threadIdx.x, id = own.IdOf(kKeySide, key);
    if (id >= 0 && own.KeysWith(id).begin == key) ids[atomicAdd(&count, 1)] = id;
  }
  __syncthreads();
  for (int i = 0; i < count; ++i) FrameFinder(p, row, kv_head, ids[i]).Run();
}

}  // namespace jax_fattn::hopper::eight_bits
