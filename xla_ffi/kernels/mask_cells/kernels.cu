// Evaluates a mask_mod in the cells that its bounds left partial, once for all the heads that share
// it. It finds which of them are really empty or full, and may keep their bits.
#include "xla_ffi/kernels/attention/mask.cuh"
#include "xla_ffi/kernels/attention/mods.cuh"
#include "xla_ffi/kernels/common/warp.cuh"
#include "xla_ffi/kernels/mask_cells/params.h"

namespace jax_fattn::mask_cells {

// All the warp's lanes call this, and each takes two keys in 64.
INLINE Kind LookAt(const Params& p, int64_t cell, bool is_full) {
  const int64_t strip = cell / p.counts[kKeySide], matrix = strip / p.counts[kQuerySide];
  const int first_query = int(strip % p.counts[kQuerySide]) << p.shifts[kQuerySide];
  const int first_key = int(cell % p.counts[kKeySide]) << p.shifts[kKeySide];
  const auto [q_len, kv_len] = p.lengths;
  const int end_query = min(first_query + (1 << p.shifts[kQuerySide]), q_len);
  const int end_key = min(first_key + (1 << p.shifts[kKeySide]), kv_len);
  const int lines = CeilDiv(q_len, kQueriesPerWord), width = CeilDiv(kv_len, 8) * 8;
  const mod::HeadTerms terms(p.mod, p.has_rows * (matrix / p.heads),
                             p.has_heads * (matrix % p.heads));
  uint32_t shown = 0, hidden = 0;
#pragma unroll 1
  for (int key = first_key + 2 * Lane(); key < CeilDiv(end_key, 8) * 8; key += kStripTokens) {
#pragma unroll 1
    for (int query = first_query; query < end_query; query += kQueriesPerWord) {
      const uint32_t of_key = BitsBelow(min(q_len - query, kQueriesPerWord));
      const uint32_t existing = (key < kv_len) * of_key | (key + 1 < kv_len) * of_key << 16;
      uint32_t words = ~0u;
#pragma unroll
      for (int i = 0; i < 2 * kQueriesPerWord && !is_full; ++i) {
        const mod::Pair<2, 4> at{terms, query, key, i % kQueriesPerWord, i / kQueriesPerWord};
        words &= mod::IsShownAt(at) ? ~0u : ~(1u << i);
      }
      shown |= words & existing, hidden |= ~words & existing;
      if (!p.bits) continue;
      uint16_t* const to = p.bits + (matrix * lines + query / kQueriesPerWord) * width + key;
      *reinterpret_cast<uint32_t*>(to) = words & existing;
    }
  }
  return !__any_sync(~0u, shown) ? kEmpty : __any_sync(~0u, hidden) ? kPartial : kFull;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    portable_mask_cells(const __grid_constant__ Params p) {
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / 32 * p.cells_of_a_warp;
  const bool exists = Lane() < p.cells_of_a_warp && first + Lane() < p.cells;
  int own = exists ? p.known[first + Lane()] : kEmpty;
  uint32_t wanted = __ballot_sync(~0u, own == kPartial || (own == kFull && p.bits));
  for (; wanted; wanted &= wanted - 1) {
    const int lane = __ffs(wanted) - 1;
    const Kind kind = LookAt(p, first + lane, __shfl_sync(~0u, own, lane) == kFull);
    own = Lane() == lane ? kind : own;
  }
  if (exists) p.found[first + Lane()] = own;
}

}  // namespace jax_fattn::mask_cells
