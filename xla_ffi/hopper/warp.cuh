// Values that the lanes of a warp share.
#ifndef XLA_FFI_HOPPER_WARP_CUH_
#define XLA_FFI_HOPPER_WARP_CUH_

#include <cstdint>
#include <cstring>

#define INLINE __device__ __forceinline__

namespace jax_fattn::hopper {

INLINE int Lane() { return threadIdx.x % 32; }

// Tells the compiler that a value is the same in all lanes, so it can use uniform registers.
INLINE int Uniform(int value) { return __shfl_sync(~0u, value, 0); }

// Reads through lane 0, which is also the lane that later frees the slot for the whole warp.
template <typename Value>
INLINE Value ReadAsWarp(const Value& shared) {
  int words[sizeof(Value) / 4] = {};
#pragma unroll
  for (unsigned i = 0; i < sizeof(Value) / 4; ++i) {
    if (Lane() == 0) words[i] = reinterpret_cast<const int*>(&shared)[i];
    words[i] = Uniform(words[i]);
  }
  Value value;
  memcpy(&value, words, sizeof(value));
  return value;
}

INLINE int64_t SumOfLanes(int64_t value) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) value += __shfl_xor_sync(~0u, value, bit);
  return value;
}

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_HOPPER_WARP_CUH_
