// Warps that have no other job zero the gradients of the keys that no query sees.
#ifndef XLA_FFI_KERNELS_SM90_BACKWARD_DEAD_KEYS_CUH_
#define XLA_FFI_KERNELS_SM90_BACKWARD_DEAD_KEYS_CUH_

#include "xla_ffi/kernels/common/ptx.cuh"
#include "xla_ffi/kernels/sm90/backward/params.h"

namespace jax_fattn::hopper {

template <int kHeadSize>
INLINE void ZeroDeadKeys(const Params& p, int warp, int warps) {
  const int tokens = p.rows * p.kv_len, words = p.kv_heads * (kHeadSize / 8);
  for (int first = 32 * warp; first < tokens; first += 32 * warps) {
    const int token = first + Lane();
    const bool is_dead =
        token < tokens && !p.sequences.IsLive(token / p.kv_len, token % p.kv_len, kKeySide);
    for (uint32_t dead = __ballot_sync(~0u, is_dead); dead; dead &= dead - 1) {
      const int64_t start = int64_t{first + __ffs(dead) - 1} * words;
#pragma unroll 1
      for (int word = Lane(); word < words; word += 32) {
        __stcs(static_cast<uint4*>(p.dkey) + start + word, uint4{});
        __stcs(static_cast<uint4*>(p.dvalue) + start + word, uint4{});
      }
    }
  }
}

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_KERNELS_SM90_BACKWARD_DEAD_KEYS_CUH_
