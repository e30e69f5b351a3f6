// Where the float32 sum of dquery lives. It fills two buffers shaped like dquery, and the first is
// dquery itself, which halves the workspace.
//
// Tokens, counted over all rows, go in pairs, so that a warp's additions fill whole cache lines. A
// line holds one chunk of features of both tokens. A head's chunks fill, in turn, the pair's two
// places in the first buffer and its two in the second.
#ifndef XLA_FFI_KERNELS_SM90_BACKWARD_QUERY_SUM_CUH_
#define XLA_FFI_KERNELS_SM90_BACKWARD_QUERY_SUM_CUH_

#include "xla_ffi/kernels/common/ptx.cuh"
#include "xla_ffi/kernels/sm90/backward/params.h"

namespace jax_fattn::hopper {

inline constexpr int kChunkWidth = 16;

// Quarter c of a chunk holds the c-th pair of its first eight features, and of its last eight: what
// one lane gets from the tensor cores.
template <int kHeadSize>
class QuerySum {
  static constexpr int kLineBytes = 2 * kChunkWidth * sizeof(float), kPlaceBytes = 2 * kHeadSize;
  static constexpr int kLinesPerPlace = kPlaceBytes / kLineBytes;

 public:
  INLINE QuerySum(const Params& p, int token, int head, int quarter)
      : p_(p),
        offset_((token & ~1) * TokenBytes() + head * kPlaceBytes + (token & 1) * kLineBytes / 2 +
                quarter * sizeof(float4)) {}

  // For the token that is `pairs_on` pairs later.
  INLINE float4* Chunk(int chunk, int pairs_on = 0) const {
    const int place = chunk / kLinesPerPlace, line = chunk % kLinesPerPlace;
    char* half = place < 2 ? p_.sum_halves[0] : p_.sum_halves[1];
    return reinterpret_cast<float4*>(half + offset_ + (2 * pairs_on + place % 2) * TokenBytes() +
                                     line * kLineBytes);
  }

 private:
  INLINE int64_t TokenBytes() const { return int64_t{p_.kv_heads * p_.group} * kPlaceBytes; }

  const Params& p_;
  const int64_t offset_;
};

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_KERNELS_SM90_BACKWARD_QUERY_SUM_CUH_
