// A call for the decode kernel: the shapes, options and buffers of this device's shard.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "xla_ffi/kernels/sm90/decode/params.h"
#include "xla_ffi/runtime/arena.h"
#include "xla_ffi/runtime/types.h"

namespace jax_fattn::hopper::decode {

// What tells one compiled kernel from another.
struct Configuration {
  Type type, stored;  // Of the query, and of the cache.
  int64_t head_size, value_size;
  bool has_cap, has_slopes, shares_pool;
  Tiling tiling;
  bool has_scales = false, keeps_remainders = false;
  bool has_few_vectors = false;  // At most eight for a key/value head, which halves the softmax.
};

// Points `p` into the workspace, and returns the size of that. Rows never need more together than
// apart, so a lowering that asks for one row's size serves any shard.
inline size_t LayOutWorkspace(void* workspace, int64_t sequences, int64_t slots, int64_t value_size,
                              Params& p) {
  Arena arena(workspace);
  p.schedule = arena.Take<Schedule>(1);
  p.scheduled = arena.Take<Scheduled>(sequences);
  p.split_out = arena.Take<float>(slots * value_size);
  p.split_totals = arena.Take<Totals>(slots);
  return arena.bytes();
}

inline size_t WorkspaceBytes(int64_t sequences, int64_t slots, int64_t value_size) {
  Params unused;
  return LayOutWorkspace(nullptr, sequences, slots, value_size, unused);
}

// The most that a sequence needs for each query head, under a fixed split.
inline int64_t FixedSlots(int64_t q_len, int64_t kv_len) {
  const int64_t splits = CeilDiv<int64_t>(kv_len, kFixedSplitKeys);
  return splits > 1 ? std::min<int64_t>(q_len * splits, kFixedSplits) : 0;
}

struct Call {
  Configuration configuration;
  Params params;  // But for what depends on the device and the workspace.

  int64_t sequences() const { return params.rows * params.sequences.per_row; }

  // The vectors of split sequences for which a workspace of this size has room.
  int64_t SlotsIn(size_t bytes) const {
    const Params& p = params;
    const int64_t kv_len = p.sequences.tokens[kKeySide];
    const int64_t needed =
        p.has_fixed_split * sequences() * p.kv_heads * p.group * FixedSlots(p.q_len, kv_len);
    if (bytes < WorkspaceBytes(sequences(), needed, p.value_size))
      throw std::runtime_error("the lowering gave this shard too small a workspace");
    if (p.has_fixed_split || kv_len <= kUnsplitKeys) return needed;
    const int64_t spare = int64_t(bytes) - int64_t(WorkspaceBytes(sequences(), 2, 1));
    return Clamp(spare / int64_t(4 * p.value_size + sizeof(Totals)), 0, kSaturated);
  }
};

}  // namespace jax_fattn::hopper::decode
