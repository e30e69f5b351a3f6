// The sizes that the Hopper backward takes, and the workspace that they need. Routing asks too.
#ifndef XLA_FFI_HOPPER_SHAPE_H_
#define XLA_FFI_HOPPER_SHAPE_H_

#include <algorithm>

#include "xla_ffi/hopper/jobs.h"
#include "xla_ffi/kernels/sm90/backward/params.h"
#include "xla_ffi/runtime/arena.h"

namespace jax_fattn::hopper {

struct Shape {
  int64_t rows, q_len, kv_len, kv_heads, group, head_size;
  int64_t spans;  // In a row. A dense row has none.
  bool has_lengths, has_ids;
  bool has_mask = false;  // Then the rows are dense, and ids are a part of the mask.

  int64_t sequences() const { return rows * std::max<int64_t>(spans, 1); }

  Shape WithRows(int64_t count) const {
    Shape part = *this;
    part.rows = count;
    return part;
  }

  // A call with more rows than fit is run in several launches. Zero if not even one row fits.
  int64_t RowsPerLaunch() const {
    if (has_mask) return Fits() ? rows : 0;
    int64_t count = rows;
    while (count > 1 && !WithRows(count).Fits()) count = CeilDiv<int64_t>(count, 2);
    return WithRows(count).Fits() ? count : 0;
  }

  // Into one launch.
  bool Fits() const {
    // Spans beside ids are mostly spare, and cost less to sort.
    constexpr int64_t kMaxCount = 1 << 28, kMaxSpansBesideIds = 1 << 16;
    const int64_t most_sequences = has_ids ? kMaxSpansBesideIds : kMaxSortedSequences;
    const bool fits_queue = spans ? sequences() <= most_sequences : !has_ids || has_mask;
    return fits_queue && std::max({rows * q_len, rows * kv_len, MostTiles() * group}) <= kMaxCount;
  }

  // Each sequence may end in a partly filled tile.
  int64_t MostTiles() const { return (rows * (kv_len / kKeyTile) + sequences()) * kv_heads; }

  int64_t MostPartials() const {
    constexpr int64_t kWorkers = 132, kItemsPerWorker = 4;
    const int64_t tiles = rows * kv_len * kv_heads / kKeyTile;
    // Enough tiles of known lengths leave only the last wave to split.
    const bool is_plenty =
        !spans && !has_lengths && !has_mask && tiles >= kItemsPerWorker * kWorkers;
    // With these the workspace is still under cuDNN's, which keeps each head of a group apart.
    const int64_t affordable = group == 1 ? std::min(tiles / 3, kWorkers) : tiles * group * 4 / 3;
    return std::min(affordable, (is_plenty ? 1 : has_mask ? 2 : kItemsPerWorker) * kWorkers);
  }

  Jobs JobsOf(const Params& p) const {
    Jobs jobs{};
    jobs.heads = rows * kv_heads, jobs.group = group;
    jobs.strips = CeilDiv<int64_t>(kv_len, kStripTokens), jobs.width = kKeyTile / kStripTokens;
    (p.mask.differs_within_group ? jobs.in_series : jobs.at_each_step) = group;
    jobs.step_tokens = kQueryTile;
    jobs.least_steps = 8, jobs.most_partials = p.most_partials;
    jobs.section = std::max(2 * p.workers / jobs.PerHead(), 1);
    jobs.lead = 1.1;  // More would mix more heads than L2 holds.
    return jobs;
  }

  // Points `p` into the workspace, and returns the size of that.
  size_t LayOutWorkspace(void* workspace, Params& p) const {
    Arena arena(workspace);
    const int64_t tokens = rows * q_len, heads = kv_heads * group, vector_bytes = 2 * head_size;
    p.most_partials = MostPartials();
    if (has_mask) {
      LayOut(p.jobs = JobsOf(p), arena);
      p.queue = reinterpret_cast<WorkQueue*>(p.jobs.queue);
    } else {
      p.queue = arena.Take<WorkQueue>(1);
      p.items = arena.Take<WorkItem>(MostTiles() + p.most_partials);
      p.partials = arena.Take<Partial>(p.most_partials);
    }
    p.partial_gradients = arena.Take<char>(p.most_partials * 2 * kKeyTile * vector_bytes);
    p.offsets = arena.Take<Offsets>(tokens * heads);
    const int64_t half_bytes = (tokens + tokens % 2) * heads * vector_bytes;
    // The sum holds whole pairs of tokens, for which an odd dquery is too short.
    p.sum_halves[0] = tokens % 2 ? arena.Take<char>(half_bytes) : static_cast<char*>(p.dquery);
    p.sum_halves[1] = arena.Take<char>(half_bytes);
    return arena.bytes();
  }

  // For every launch. The last may have fewer rows and yet need more, as an odd count of tokens
  // does.
  size_t WorkspaceBytes() const {
    Params unused{};
    const int64_t most = RowsPerLaunch(), last = (rows - 1) % most + 1;
    return std::max(WithRows(most).LayOutWorkspace(nullptr, unused),
                    WithRows(last).LayOutWorkspace(nullptr, unused));
  }
};

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_HOPPER_SHAPE_H_
