// Warps that have no other job zero the gradients of the keys that no query sees.
#pragma once

#include "xla_ffi/kernels/sm90/backward/variant.cuh"

namespace jax_fattn::hopper::backward {

INLINE void ZeroToken(void* gradient, int token, int words) {
#pragma unroll 1
  for (int word = Lane(); word < words; word += 32)
    __stcs(static_cast<uint4*>(gradient) + int64_t{token} * words + word, uint4{});
}

INLINE void ZeroDeadKeys(const Params& p, int warp, int warps) {
  const int tokens = p.rows * p.kv_len;
  for (int first = 32 * warp; first < tokens; first += 32 * warps) {
    const int token = first + Lane();
    const bool is_dead =
        token < tokens && !p.sequences.IsLive(token / p.kv_len, token % p.kv_len, kKeySide);
    for (uint32_t dead = __ballot_sync(~0u, is_dead); dead; dead &= dead - 1) {
      ZeroToken(p.dkey, first + __ffs(dead) - 1, p.kv_heads * kHeadWords);
      ZeroToken(p.dvalue, first + __ffs(dead) - 1, p.kv_heads * kValueWords);
    }
  }
}

}  // namespace jax_fattn::hopper::backward
