// The warpgroup that has the second half of a wide value. The first hands it each tile's weights.
#pragma once

#include "xla_ffi/kernels/sm90/decode/sums.cuh"

namespace jax_fattn::hopper::decode {

#if VALUE_SIZE > 256

// Gives the address of a lane's own words, which the same lane of the other warpgroup has too.
INLINE uint32_t PAddress(Shared& shared, int step) {
  return SharedAddress(shared.P[step], threadIdx.x % 128);
}
INLINE uint32_t FactorAddress(Shared& shared, int second) {
  return SharedAddress(shared.factors, VectorOfLane(0, second));
}

// `factors` multiply the sums so far. After the last tile they come once more, and finish those.
INLINE void HandOn(Shared& shared, PipelineStates& states, const NarrowP* P,
                   const float (&factors)[2]) {
  states.P.WaitUntilEmpty();
#pragma unroll
  for (int i = 0; P && i < kKeyTile / 16; ++i) StoreWord(PAddress(shared, i), (*P)[i]);
#pragma unroll
  for (int second = 0; second < 2; ++second) {
    if (Lane() % 4 == 0)
      StoreInteger(FactorAddress(shared, second), __float_as_int(factors[second]));
  }
  states.P.FillAsLane();
}

INLINE void Follow(const Params& p, Shared& shared) {
  PipelineStates states(shared);
  const auto take_factors = [&](float (&factors)[2]) {
#pragma unroll
    for (int second = 0; second < 2; ++second)
      factors[second] = __int_as_float(LoadInteger(FactorAddress(shared, second)));
    states.P.ReleaseAsLane();
  };
  while (true) {
    states.items.WaitUntilFull();
    const Item& item = shared.items[states.items.stage()];
    const int tiles = ReadAsWarp(item.tiles);
    if (tiles < 0) return;
    Sums out = {};
    float factors[2];
    for (int tile = 0; tile < tiles; ++tile) {
      AtValues(states).WaitUntilFull();
      if (!kWidens) FenceProxyAsync();  // The producer's copies.
      states.P.WaitUntilFull();
      NarrowP P;
#pragma unroll
      for (int i = 0; i < kKeyTile / 16; ++i) LoadWord(PAddress(shared, i), P[i]);
      take_factors(factors);
      if (__any_sync(~0u, factors[0] != 1 || factors[1] != 1)) Softmax::Rescale(out, factors);
      WgmmaFence(), StartSums(shared, states, kOwnValueSize, P, /*adds=*/true, out);
      WgmmaWait<0>(out);
      AtValues(states).Release();
    }
    states.P.WaitUntilFull();
    take_factors(factors);
#pragma unroll
    for (int second = 0; second < 2; ++second)
      Destination(p, item, 0, second).Store<kSharers>(p, kOwnValueSize, out, factors[second]);
    states.items.Release();
  }
}

#else

INLINE void HandOn(Shared&, PipelineStates&, const NarrowP*, const float (&)[2]) {}
INLINE void Follow(const Params&, Shared&) {}

#endif

}  // namespace jax_fattn::hopper::decode
