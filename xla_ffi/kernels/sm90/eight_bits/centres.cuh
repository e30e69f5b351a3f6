// A document's centre is about the mean of its keys. Subtracting any vector from them all leaves
// the softmax as it is, so a sample will do.
//
// Under a mask, the keys may also hold padding of any size. So the sample leaves out those that
// are far larger than its smallest, and zeros, which would only dilute it.
#pragma once

#include "xla_ffi/kernels/attention/config.cuh"
#include "xla_ffi/kernels/common/memory.cuh"
#include "xla_ffi/kernels/sm90/eight_bits/documents.cuh"

namespace jax_fattn::hopper::eight_bits {

// A whole block has one. A few neighbouring lanes hold a key, each a part of it.
class CentreFinder {
  static constexpr int kLaneFeatures = 16, kLanes = HEAD_SIZE / kLaneFeatures;
  using Part = float[kLaneFeatures];
  // The sample has all of so many keys at each end, since padding may leave few.
  static constexpr int kAtEachEnd = 16, kStride = 16, kUsualSamples = 256;
  static constexpr int kAtOnce = kCentreThreads / kLanes;
  // These bound squared norms. The smallest key counts for less, since it may be a sink.
  static constexpr float kOverSecond = 4 * 4, kOverSmallest = 64 * 64;
  static constexpr int kWarps = kCentreThreads / 32;

 public:
  INLINE CentreFinder(const Params& p, int row, int kv_head, int id)
      : p_(p),
        row_(p, row),
        first_(int64_t{row} * p.kv_len),
        kv_head_(kv_head),
        id_(id),
        keys_(row_.KeysWith(id)) {}

  INLINE void Run() const {
    __shared__ float sums[kWarps][HEAD_SIZE];
    __shared__ int count;
    if (threadIdx.x == 0) count = 0;
    const float limit = FindLimit();
    Part sum = {};
    int own_count = 0;
    ForEachSample([&](const Part& key, float norm) {
      if (!(norm > 0 && norm <= limit)) return;
      own_count += Lane() % kLanes == 0;
#pragma unroll
      for (int i = 0; i < kLaneFeatures; ++i) sum[i] += key[i];
    });
#pragma unroll
    for (int i = 0; i < kLaneFeatures; ++i) {
#pragma unroll
      for (int bit = kLanes; bit < 32; bit *= 2) sum[i] += __shfl_xor_sync(~0u, sum[i], bit);
      if (Lane() < kLanes) sums[threadIdx.x / 32][Lane() * kLaneFeatures + i] = sum[i];
    }
    own_count = __reduce_add_sync(~0u, own_count);
    if (Lane() == 0) atomicAdd(&count, own_count);
    __syncthreads();
    if (const int pair = threadIdx.x; pair < HEAD_SIZE / 2) {
      float low = 0, high = 0;
      for (const auto& of_warp : sums) low += of_warp[2 * pair], high += of_warp[2 * pair + 1];
      reinterpret_cast<uint32_t*>(
          p_.centres)[row_.CentreOf(keys_, kv_head_) * (HEAD_SIZE / 2) + pair] =
          Pack<Element>(__fdividef(low, max(count, 1)), __fdividef(high, max(count, 1)));
    }
    __syncthreads();
  }

 private:
  template <typename Visit>
  INLINE void ForEachSample(const Visit& visit) const {
    const int keys = keys_.end - keys_.begin, at_ends = min(keys, 2 * kAtEachEnd);
    // A mask may leave few keys anywhere.
    const int stride =
        p_.has_mask ? kStride : max(kStride, CeilDiv(keys, kUsualSamples - 2 * kAtEachEnd));
    const int samples = at_ends + (keys - at_ends) / stride;
#pragma unroll 2
    for (int first = 0; first < samples; first += kAtOnce) {
      const int sample = first + threadIdx.x / kLanes;
      const int key = sample < kAtEachEnd ? keys_.begin + sample
                      : sample < at_ends  ? keys_.end - at_ends + sample
                                          : keys_.begin + kAtEachEnd + (sample - at_ends) * stride;
      const bool exists = sample < samples && row_.IdOf(kKeySide, key) == id_;
      const int64_t vector = (first_ + key) * p_.kv_heads + kv_head_;
      const char* const own = p_.key + 2 * (vector * HEAD_SIZE + Lane() % kLanes * kLaneFeatures);
      Part part;
      float norm = 0;
#pragma unroll
      for (int i = 0; i < kLaneFeatures; i += 8) {
        uint32_t words[4];
        LoadIf(exists, own + 2 * i, words);
        Widen<Element>({words[0], words[1], words[2], words[3]},
                       reinterpret_cast<float (&)[8]>(part[i]));
      }
#pragma unroll
      for (float x : part) norm = fmaf(x, x, norm);
#pragma unroll
      for (int bit = 1; bit < kLanes; bit *= 2) norm += __shfl_xor_sync(~0u, norm, bit);
      visit(part, norm);
    }
  }

  INLINE float FindLimit() const {
    // Positive floats are ordered as their bits are.
    __shared__ uint32_t smallest, second, ties;
    if (threadIdx.x == 0) smallest = second = __float_as_uint(kLargestFloat), ties = 0;
    float own[2] = {kLargestFloat, kLargestFloat};
    ForEachSample([&](const Part&, float norm) {
      if (norm > 0 && Lane() % kLanes == 0)
        own[1] = fminf(own[1], fmaxf(own[0], norm)), own[0] = fminf(own[0], norm);
    });
    const auto offer = [](uint32_t& least, float x) {
      const uint32_t of_warp = __reduce_min_sync(~0u, __float_as_uint(x));
      if (Lane() == 0) atomicMin(&least, of_warp);
      __syncthreads();
    };
    __syncthreads();
    offer(smallest, own[0]);
    const bool has_smallest = own[0] < kLargestFloat && __float_as_uint(own[0]) == smallest;
    offer(second, has_smallest && atomicAdd(&ties, 1) == 0 ? own[1] : own[0]);
    return fminf(
        fminf(kOverSecond * __uint_as_float(second), kOverSmallest * __uint_as_float(smallest)),
        kLargestFloat);
  }

  const Params& p_;
  const Row row_;
  const int64_t first_;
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
  for (int i = 0; i < count; ++i) CentreFinder(p, row, kv_head, ids[i]).Run();
}

}  // namespace jax_fattn::hopper::eight_bits
