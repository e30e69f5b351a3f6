// The warpgroup that has the second half of a wide value. The first hands it each tile's weights.
#ifndef XLA_FFI_KERNELS_SM90_SERVING_FOLLOWER_CUH_
#define XLA_FFI_KERNELS_SM90_SERVING_FOLLOWER_CUH_

#include "xla_ffi/kernels/sm90/serving/sums.cuh"

namespace jax_fattn::hopper::serving {

#if VALUE_SIZE > 256

// Of a lane's own words, which the same lane of the other warpgroup has too.
INLINE uint32_t WeightsAddress(Shared& shared, int step) {
  return SharedAddress(shared.weights[step], threadIdx.x % 128);
}
INLINE uint32_t FactorAddress(Shared& shared, int second) {
  return SharedAddress(shared.factors, VectorOfLane(0, second));
}

// `factors` multiply the sums so far. After the last tile they come once more, and finish those.
INLINE void HandOn(Shared& shared, Cursors& at, const Weights* weights, const float (&factors)[2]) {
  at.weights.WaitUntilEmpty();
#pragma unroll
  for (int i = 0; weights && i < kKeyTile / 16; ++i)
    StoreWord(WeightsAddress(shared, i), (*weights)[i]);
#pragma unroll
  for (int second = 0; second < 2; ++second) {
    if (Lane() % 4 == 0)
      StoreInteger(FactorAddress(shared, second), __float_as_int(factors[second]));
  }
  at.weights.FillAsLane();
}

INLINE void Follow(const Params& p, Shared& shared) {
  Cursors at(shared);
  const auto take_factors = [&](float (&factors)[2]) {
#pragma unroll
    for (int second = 0; second < 2; ++second)
      factors[second] = __int_as_float(LoadInteger(FactorAddress(shared, second)));
    at.weights.ReleaseAsLane();
  };
  while (true) {
    at.items.WaitUntilFull();
    const Item& item = shared.items[at.items.slot()];
    const int tiles = ReadAsWarp(item.tiles);
    if (tiles < 0) return;
    Sums out = {};
    float factors[2];
    for (int tile = 0; tile < tiles; ++tile) {
      AtValues(at).WaitUntilFull();
      if (!kWidens) PublishToAsyncUnits();  // The loader's copies.
      at.weights.WaitUntilFull();
      Weights weights;
#pragma unroll
      for (int i = 0; i < kKeyTile / 16; ++i) LoadWord(WeightsAddress(shared, i), weights[i]);
      take_factors(factors);
      if (__any_sync(~0u, factors[0] != 1 || factors[1] != 1)) Softmax::Rescale(out, factors);
      BeginProducts(), StartSums(shared, at, kOwnValueSize, weights, /*adds=*/true, out);
      WaitForProducts<0>(out);
      AtValues(at).Release();
    }
    at.weights.WaitUntilFull();
    take_factors(factors);
#pragma unroll
    for (int second = 0; second < 2; ++second)
      Destination(p, item, 0, second).Store(p, kOwnValueSize, out, factors[second]);
    at.items.Release();
  }
}

#else

INLINE void HandOn(Shared&, Cursors&, const Weights*, const float (&)[2]) {}
INLINE void Follow(const Params&, Shared&) {}

#endif

}  // namespace jax_fattn::hopper::serving

#endif  // XLA_FFI_KERNELS_SM90_SERVING_FOLLOWER_CUH_
