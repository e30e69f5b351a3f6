// The jobs of a masked forward, and the workspace that they need. Routing asks too.
#pragma once

#include "xla_ffi/launch/forward_call.h"

namespace jax_fattn::hopper::forward {

// A split has at least about this many keys.
inline constexpr int kLeastSplitKeys = 512;

// Points `p` into the workspace, and returns the size of that.
inline size_t LayOutJobs(const Call& call, int slots, void* workspace, Params& p) {
  Arena arena(workspace);
  int width = 0;
  p.lists.count = 0;
  for (const auto& [tiling, step_time] : call.configuration.ways) {
    Jobs& jobs = p.lists.ways[p.lists.count++] = {};
    jobs.heads = call.rows * call.kv_heads, jobs.group = call.group;
    jobs.strips = CeilDiv<int64_t>(call.sequences.tokens[kQuerySide], kUnitQueries);
    jobs.width = tiling.warpgroups, width = std::max(width, jobs.width);
    (call.mask.differs_within_group ? jobs.apart : jobs.interleaved) = call.group;
    jobs.by_rows = p.goes_by_rows * call.rows;
    jobs.step_tokens = tiling.keys, jobs.step_time = step_time;
    jobs.least_steps = CeilDiv(kLeastSplitKeys, tiling.keys), jobs.most_slots = slots;
    LayOut(jobs, arena);
  }
  const int64_t vectors = int64_t{slots} * width * kUnitQueries;
  p.split_out = arena.Take<float>(vectors * call.configuration.value_size);
  p.split_totals = arena.Take<Totals>(vectors);
  return arena.bytes();
}

inline size_t JobBytes(const Call& call, int slots) {
  Params unused{};
  return LayOutJobs(call, slots, nullptr, unused);
}

// The lowering cannot know a shard's size, so the handler takes as many as it finds room for.
inline int SlotsIn(size_t bytes, const Call& call, int most) {
  int slots = 0;
  for (int more = 256; more > 0; more /= 2) {
    if (slots + more <= most && JobBytes(call, slots + more) <= bytes) slots += more;
  }
  return slots;
}

}  // namespace jax_fattn::hopper::forward
