// A block that owns short rows takes all of a head's tiles of keys in turn, and finishes dquery
// itself. Between a tile's visits, each thread keeps its share of the sum in the block's own part
// of the workspace, which stays in L2. So no pass zeroes or narrows a sum, and its bits never vary.
#pragma once

#include "xla_ffi/kernels/sm90/backward/findings.cuh"
#include "xla_ffi/kernels/sm90/backward/shared.cuh"

#if OWNS_ROWS

namespace jax_fattn::hopper::backward {

class OwnSum {
  static constexpr int kThreads = 128;

 public:
  INLINE OwnSum(const Params& p, const Shared& shared, const Step& step)
      : p_(p), visit_(ReadAsWarp(step.visit)) {
    const auto found = Findings::FromBits(kIsHalf<Element> ? ReadAsWarp(shared.findings) : 0);
    const float traced = kHasScales ? TracedScale(p.score, ReadAsWarp(step.row)) : 1;
    factor_ = Score(p.score, traced).dot_scale() * found.Headroom();
    vector_ = ReadAsWarp(step.first_query) * int64_t{p.heads()} + ReadAsWarp(step.head);
    queries_ = ReadAsWarp(step.bounds.queries);
  }

  // Starts the features from `first` on with what the earlier visits have left, if this is the
  // last.
  template <int kCount>
  INLINE void Begin(float (&sums)[kCount], int first) const {
    const float4* const own = At(first);
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      const float4 x = visit_.is_last && !visit_.is_first ? __ldcg(own + i * kThreads) : float4{};
      sums[4 * i] = x.x, sums[4 * i + 1] = x.y, sums[4 * i + 2] = x.z, sums[4 * i + 3] = x.w;
    }
  }

  template <int kCount>
  INLINE void End(const float (&sums)[kCount], int first) const {
    if (visit_.is_last) return Finish(sums, first);
    float4* const own = At(first);
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      const float* x = sums + 4 * i;
      visit_.is_first ? __stcg(own + i * kThreads, {x[0], x[1], x[2], x[3]})
                      : RedAdd4(own + i * kThreads, x[0], x[1], x[2], x[3]);
    }
  }

 private:
  INLINE float4* At(int feature) const {
    const int64_t tile = int64_t{blockIdx.x} * p_.owned_tiles() + visit_.tile;
    return reinterpret_cast<float4*>(p_.sums) + (tile * (kHeadSize / 8) + feature / 8) * kThreads +
           threadIdx.x % kThreads;
  }

  template <int kCount>
  INLINE void Finish(const float (&sums)[kCount], int first) const {
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int query = threadIdx.x / 32 % 4 * 16 + RowInWarp(second);
      uint4* const vector =
          static_cast<uint4*>(p_.dquery) + (vector_ + query * p_.heads()) * kHeadWords + first / 8;
      StoreRow<Element, /*kMayBeShort=*/false, /*kIsStreamed=*/true>(
          sums, second, factor_, vector, query < queries_, min(kHeadWords - first / 8, kCount / 4));
    }
  }

  const Params& p_;
  const Visit visit_;
  float factor_;
  int64_t vector_;
  int queries_;
};

}  // namespace jax_fattn::hopper::backward

#endif
