// A pass's products by mma.sync. Each has ended when its function returns.
#pragma once

#include "xla_ffi/kernels/sm80/products.cuh"
#include "xla_ffi/kernels/sm80/tangents/variant.cuh"

namespace jax_fattn::portable {

static_assert(kChunksAtOnce == 1);
inline constexpr int kTeamTokens = kWarpTokens;  // The threads that multiply together hold so many.

template <Vector kVector, bool kOfHeld>
using Stored = Vectors<kSizeOf<kVector>, kOfHeld, kOfHeld * kStepsInRegisters<kVector>>;
template <Vector kVector, int kFetched = kStepsInRegisters<kVector>>
struct OwnVectors : HeldVectors<kSizeOf<kVector>, kFetched, kFetched> {
  INLINE void Release() const {}
};
template <int kSize>
using OwnSums = Sums<kSize>;

INLINE void PublishCopies() {}
INLINE void OpenProducts() {}
INLINE void CloseProducts() {}
INLINE void AwaitProducts() {}
template <bool kIsResult, typename Result>
INLINE void Keep(Result&) {}

}  // namespace jax_fattn::portable
