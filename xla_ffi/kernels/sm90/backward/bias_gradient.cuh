// The gradient of a bias that nothing shares is that of the logits, which a step has in shared
// memory.
#pragma once

#include "xla_ffi/kernels/sm90/backward/findings.cuh"
#include "xla_ffi/kernels/sm90/backward/shared.cuh"

#if STORES_DBIAS

namespace jax_fattn::hopper::backward {

// A warpgroup's job in the current step, for those halves of the keys that have a bit in `halves`.
INLINE void StoreDBias(const Params& p, const Shared& shared, const PipelineStates& states,
                       int halves) {
  const Step& step = states.step();
  const auto found = Findings::FromBits(kIsHalf<Element> ? ReadAsWarp(shared.findings) : 0);
  const int row = ReadAsWarp(step.row), first_key = ReadAsWarp(step.first_key);
  const int queries = ReadAsWarp(step.bounds.queries), keys = ReadAsWarp(step.bounds.keys);
  const int warp = threadIdx.x / 32 % 4, query = 16 * warp + RowInWarp(0);
  const int words = CeilDiv(p.kv_len, 8);
  const int64_t line = int64_t{row * (p.heads() - 1) + ReadAsWarp(step.head)} * p.q_len +
                       ReadAsWarp(step.first_query) + query;
  uint4* const first = static_cast<uint4*>(p.dbias) + line * words + first_key / 8 + Lane() % 4;
  const auto tile = shared.dS[states.dS.stage()];
#pragma unroll 2
  for (int key = 0; key < kKeyTile; key += 32) {
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      uint32_t pairs[4];
      LdmatrixTrans(tile.WordAddress(key + Lane(), 2 * warp + second), pairs);
      TransposeInQuad(pairs);
#pragma unroll
      for (uint32_t& pair : pairs) {
        if (found.quarterings) pair = Times<Element>(pair, found.Headroom(), found.Headroom());
      }
      const bool exists = halves >> key / kHalfTile & 1 && query + 8 * second < queries &&
                          key + Lane() % 4 * 8 < keys;
      StoreIf(exists, first + 8 * second * words + key / 8, pairs);
    }
  }
}

}  // namespace jax_fattn::hopper::backward

#endif
