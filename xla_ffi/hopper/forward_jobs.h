// The jobs of a masked forward, and the workspace that they need. Routing asks too.
#ifndef XLA_FFI_HOPPER_FORWARD_JOBS_H_
#define XLA_FFI_HOPPER_FORWARD_JOBS_H_

#include "xla_ffi/hopper/forward_call.h"

namespace jax_fattn::hopper::forward {

// A part has at least about this many keys.
inline constexpr int kLeastPartKeys = 512;

// Points `p` into the workspace, and returns the size of that.
inline size_t LayOutJobs(const Call& call, int partials, void* workspace, Params& p) {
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
    jobs.least_steps = CeilDiv(kLeastPartKeys, tiling.keys), jobs.most_partials = partials;
    LayOut(jobs, arena);
  }
  const int64_t vectors = int64_t{partials} * width * kUnitQueries;
  p.partial_out = arena.Take<float>(vectors * call.configuration.value_size);
  p.partial_totals = arena.Take<Totals>(vectors);
  return arena.bytes();
}

inline size_t JobBytes(const Call& call, int partials) {
  Params unused{};
  return LayOutJobs(call, partials, nullptr, unused);
}

// The lowering cannot know a shard's size, so the handler takes as many as it finds room for.
inline int PartialsIn(size_t bytes, const Call& call, int most) {
  int partials = 0;
  for (int more = 256; more > 0; more /= 2) {
    if (partials + more <= most && JobBytes(call, partials + more) <= bytes) partials += more;
  }
  return partials;
}

}  // namespace jax_fattn::hopper::forward

#endif  // XLA_FFI_HOPPER_FORWARD_JOBS_H_
