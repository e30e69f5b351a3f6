// A block lists the keys that the queries of one key/value head see.
#pragma once

#include "xla_ffi/kernels/common/block.cuh"
#include "xla_ffi/kernels/decoding/params.h"

namespace jax_fattn::decoding {

// Gives a bit for each key of the octets from `first` on.
INLINE void FindSeen(const Params& p, int kv_head, int first, uint32_t (&seen)[kOctetsOfAThread]) {
  uint4 any[kOctetsOfAThread] = {};
  for (int member = 0, previous = -1; member < (p.is_key_mask ? 1 : p.group); ++member) {
    const int matrix = p.bits.IndexOf(kv_head * p.group + member);
    for (int line = 0; matrix != previous && line < p.bits.lines; ++line) {
      const uint4* octets = reinterpret_cast<const uint4*>(p.bits.Line(matrix, line));
#pragma unroll
      for (int i = 0; i < kOctetsOfAThread; ++i) {
        const uint4 own = first + i < p.octets() ? __ldg(octets + first + i) : uint4{};
        any[i].x |= own.x, any[i].y |= own.y, any[i].z |= own.z, any[i].w |= own.w;
      }
    }
    previous = matrix;
  }
#pragma unroll
  for (int i = 0; i < kOctetsOfAThread; ++i) {
    const auto pair = [](uint32_t word) { return (word << 16 != 0) + 2 * (word >> 16 != 0); };
    seen[i] = pair(any[i].x) | pair(any[i].y) << 2 | pair(any[i].z) << 4 | pair(any[i].w) << 6;
  }
}

// The head is counted over all rows.
INLINE void ListKeys(const Params& p, int kv_head) {
  int32_t* const list = p.lists + int64_t{kv_head} * p.octets();
  int length = 0;
  for (int begin = 0; begin < p.octets(); begin += kOctetsOfAThread * blockDim.x) {
    const int first = begin + kOctetsOfAThread * threadIdx.x;
    uint32_t seen[kOctetsOfAThread];
    FindSeen(p, kv_head, first, seen);
    int count = 0;
#pragma unroll
    for (uint32_t keys : seen) count += keys != 0;
    int place = SumBeforeThread(count, length);
#pragma unroll
    for (int i = 0; i < kOctetsOfAThread; ++i) {
      if (seen[i]) list[place++] = uint32_t(first + i) << kOctet | seen[i];
    }
  }
  if (threadIdx.x == 0) p.list_lengths[kv_head] = length;
}

}  // namespace jax_fattn::decoding
