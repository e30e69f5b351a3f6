// Warps that have no other job zero the gradients of the keys that no query sees.
#pragma once

#include "xla_ffi/kernels/common/zeros.cuh"
#include "xla_ffi/kernels/sm90/backward/variant.cuh"

namespace jax_fattn::hopper::backward {

INLINE void ZeroDeadKeys(const Params& p, int warp, int warps) {
  const int tokens = p.rows * p.kv_len;
  for (int first = 32 * warp; first < tokens; first += 32 * warps) {
    const int token = first + Lane();
    const bool is_dead =
        token < tokens && !p.sequences.IsLive(token / p.kv_len, token % p.kv_len, kKeySide);
    const uint32_t dead = __ballot_sync(~0u, is_dead);
    ZeroTokens(p.dkey, first, dead, p.kv_heads * kHeadWords);
    ZeroTokens(p.dvalue, first, dead, p.kv_heads * kValueWords);
  }
}

}  // namespace jax_fattn::hopper::backward
