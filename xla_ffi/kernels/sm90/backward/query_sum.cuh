// Where the float32 sum of dquery lives. Up to half of it is in dquery itself.
//
// Tokens, counted over all rows, go in pairs, so that a warp's additions fill whole cache lines. A
// line holds one chunk of features of both tokens. The workspace is [head, pair, chunk]. In dquery
// the first chunks fill the pair's two places, or if lines do not fit those, each token's own.
#pragma once

#include "xla_ffi/kernels/sm90/backward/variant.cuh"

namespace jax_fattn::hopper::backward {

// Quarter c of a chunk holds the c-th pair of its first eight features, and of its last eight: what
// one lane gets from the tensor cores.
class QuerySum {
  static constexpr int kPlaceBytes = 2 * kSizes.head, kSectorBytes = 32;
  static constexpr int kInPlace = kSizes.chunks_in_place(), kApart = kSizes.chunks() - kInPlace;

 public:
  INLINE QuerySum(const Params& p, int token, int head, int quarter) : p_(p) {
    const int64_t place =
        (int64_t{p.is_paired ? token & ~1 : token} * p.heads() + head) * kPlaceBytes;
    const int in_line = token % 2u * kChunkBytes, in_chunk = quarter * sizeof(float4);
    const int lead = p.is_paired                  ? in_line
                     : kPlaceBytes % kSectorBytes ? place & kSectorBytes / 2
                                                  : 0;
    in_place_ = static_cast<char*>(p.dquery) + place + (lead + in_chunk);
    apart_ =
        p.sums + p.PlaceOfQuery(head, token & ~1) * (kApart * kChunkBytes) + (in_line + in_chunk);
  }

  // The second token is eight later.
  INLINE float4* Chunk(int chunk, int second = 0) const {
    return reinterpret_cast<float4*>(
        chunk < kInPlace ? in_place_ + p_.chunk_offsets[second][chunk]
                         : apart_ + (4 * second * kApart + chunk - kInPlace) * kLineBytes);
  }

 private:
  const Params& p_;
  char *in_place_, *apart_;
};

}  // namespace jax_fattn::hopper::backward
