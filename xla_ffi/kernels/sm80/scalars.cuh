// Each query's scalars: how a backward finds them, and their way to the passes after it.
#pragma once

#include "xla_ffi/kernels/attention/softmax.cuh"
#include "xla_ffi/kernels/sm80/vectors.cuh"

namespace jax_fattn::portable {

// The dot product of out and dout. The second is rounded as for its product with the values.
INLINE float ProductAt(const Params& p, int head, int token) {
  const char* const vector = OfQueries<kValueSize>(p, p.out, head).At(token);
  const auto* out = reinterpret_cast<const uint4*>(vector);
  const auto* dout = reinterpret_cast<const uint4*>(p.dout + (vector - p.out));
  const auto* remainders = reinterpret_cast<const uint2*>(p.remainders.out + (vector - p.out) / 2);
  constexpr int kWords = kValueSize * kBytesOf<Element> / 16;
  float product = 0;
#pragma unroll
  for (int first = 0; first < kWords; first += 4) {
    const int word = first + Lane() % 4;
    const uint4 x = word < kWords ? __ldg(out + word) : uint4{},
                y = word < kWords ? __ldg(dout + word) : uint4{};
    if constexpr (kIsWide<Element>) {
      const uint32_t xs[] = {x.x, x.y, x.z, x.w}, ys[] = {y.x, y.y, y.z, y.w};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        product += __uint_as_float(xs[i]) * __uint_as_float(kIsExact ? ys[i] : NearestTf32(ys[i]));
    } else {
      float xs[8], ys[8];
      Restore<Element>(x, word < kWords ? __ldg(remainders + word) : uint2{}, xs);
      Widen<Element>(y, ys);
#pragma unroll
      for (int i = 0; i < 8; ++i) product += xs[i] * ys[i];
    }
  }
  return SumOfQuad(product);
}

// The four lanes of a quad call this for one query.
INLINE QueryScalars FindScalars(const Params& p, int head, int token, bool is_live) {
  const auto own = [&](const float* all) { return __ldg(all + int64_t{head} * p.q_len + token); };
  const float lse = own(p.lse), remainder = own(p.remainders.lse), dlse = p.dlse ? own(p.dlse) : 0;
  const float delta = own(p.remainders.factor) * ProductAt(p, head, token) - dlse;
  // With every member given: here NVRTC 13.0 does not zero those that are left out.
  return lse == -Infinity() || !is_live ? QueryScalars{Infinity(), 0, 0, 0}
                                        : QueryScalars{lse, delta, -remainder * kLog2E, 0};
}

INLINE float Probability(const Score& score, float logit, float lse, float log2_remainder) {
  return Exp2(fmaf(LessLse<kHasAddend>(logit, score.scale(), lse), kLog2E, log2_remainder));
}

// The scalars of a step's queries in shared memory.
template <int kTokens>
class ScalarTile {
 public:
  // These are in the order of QueryScalars.
  enum Field { kLse, kDelta, kLog2Remainder };

  INLINE explicit ScalarTile(uint32_t address) : address_(address) {}

  INLINE void Copy(const Params& p, int head, int first, Range wanted) const {
    Copy(p.scalars + int64_t{head} * p.q_len, first, wanted);
  }

  INLINE void Copy(const QueryScalars* of_head, int first, Range wanted) const {
    const auto* source = reinterpret_cast<const float*>(of_head + first);
#pragma unroll
    for (int round = 0; round < CeilDiv(kScalarFields * kTokens, kCopyThreads); ++round) {
      const int i = round * kCopyThreads + threadIdx.x, token = i / kScalarFields;
      if ((round + 1) * kCopyThreads > kScalarFields * kTokens && token >= kTokens) break;
      CpAsyncIf<4>(first + token >= wanted.begin && first + token < wanted.end,
                   At(i % kScalarFields, token), source + i);
    }
  }

  INLINE float Of(int token, Field field) const {
    return __int_as_float(LoadInteger(At(field, token)));
  }
  INLINE QueryScalars Of(int token) const {
    return {Of(token, kLse), Of(token, kDelta), Of(token, kLog2Remainder), 0};
  }

  // Reads one field for the lane's columns of a chunk.
  INLINE void Read(Field field, int chunk, float (&x)[kLaneColumns]) const {
#pragma unroll
    for (int first = 0; first < kLaneColumns; first += 4) {
      uint32_t words[4];
      LoadWord(At(field, chunk * kChunkTokens + FirstColumnOfLane() + first), words);
#pragma unroll
      for (int i = 0; i < 4; ++i) x[first + i] = __uint_as_float(words[i]);
    }
  }

 private:
  INLINE uint32_t At(int field, int token) const {
    return address_ + 4 * (field * kTokens + token);
  }

  uint32_t address_;
};

}  // namespace jax_fattn::portable
