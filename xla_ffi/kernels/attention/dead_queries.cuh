// Warps that have no other job write the results of the queries that are in no sequence.
#pragma once

#include "xla_ffi/kernels/attention/config.cuh"
#include "xla_ffi/kernels/attention/sequences.h"
#include "xla_ffi/kernels/common/zeros.cuh"

namespace jax_fattn {

INLINE bool IsOutside(const Sequences& all, uint32_t row, uint32_t position) {
  const Extent own = all.Get(row, all.IndexAt(row, position, kQuerySide), kQuerySide);
  return position < own.start || position >= own.start + own.length;
}

template <typename Params>
INLINE void ClearDeadQueries(const Params& p, int warp, int warps) {
  const int tokens = p.rows * p.q_len, heads = p.kv_heads * p.group;
  const int words = kBytesOf<Element> == 1 ? heads * (p.value_size / 16)
                                           : heads * (p.value_size / 8) * (kBytesOf<Element> / 2);
  for (int first = 32 * warp; first < tokens; first += 32 * warps) {
    const uint32_t token = first + Lane(), row = token / p.q_len, position = token % p.q_len;
    const bool is_dead = token < tokens && IsOutside(p.sequences, row, position);
#pragma unroll 1
    for (int head = 0; is_dead && head < heads; ++head) {
      const int scalar = (row * heads + head) * p.q_len + position;
      if (p.lse) p.lse[scalar] = -Infinity();
      if (p.max_logits) p.max_logits[scalar] = -Infinity();
    }
    ZeroTokens(p.out, first, __ballot_sync(~0u, is_dead), words);
  }
}

}  // namespace jax_fattn
