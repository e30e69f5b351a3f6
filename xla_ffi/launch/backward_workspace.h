// The sizes that the Hopper backward takes, and the workspace that they need. The router asks too.
#pragma once

#include <algorithm>

#include "xla_ffi/kernels/sm90/backward/params.h"
#include "xla_ffi/launch/schedule.h"
#include "xla_ffi/runtime/arena.h"

namespace jax_fattn::hopper::backward {

struct WorkspaceShape {
  explicit WorkspaceShape(const Shape& shape)
      : rows(shape.rows),
        q_len(shape.q_len),
        kv_len(shape.kv_len),
        kv_heads(shape.kv_heads),
        group(shape.group),
        sizes{{int(shape.head_size), int(shape.value_size)}},
        spans(shape.spans),
        most_workers(shape.multiprocessors / sizes.count()),
        has_lengths(shape.has_lengths),
        has_ids(shape.has_ids),
        has_mask(shape.config["HAS_MASK"]),
        is_ordered(shape.config["IS_ORDERED"]),
        has_dropout(shape.config["HAS_DROPOUT"]),
        owns_rows(shape.config["OWNS_ROWS"]),
        leaves_dquery(shape.config["LEAVES_DQUERY"]) {}

  int64_t rows, q_len, kv_len, kv_heads, group;
  Sizes sizes;
  int64_t spans, most_workers;
  bool has_lengths, has_ids;
  bool has_mask;  // Then the rows are dense, and ids are a part of the mask.
  bool is_ordered, has_dropout, owns_rows, leaves_dquery;

  int64_t sequences() const { return rows * std::max<int64_t>(spans, 1); }
  bool cuts_runs() const { return has_ids && !has_mask; }

  // Whether a block could take all the items of a key/value head. See own_sum.cuh.
  bool CanOwnRows() const {
    return sizes.division() == kQueriesApart && !spans && !cuts_runs() &&
           kv_len <= kMostOwnedKeyTiles * sizes.key_tile() &&
           q_len <= kMostOwnedQueryTiles * kQueryTile && group * kMostOwnedQueryTiles < 1 << 16;
  }
  int64_t Workers() const {
    return owns_rows ? std::min(most_workers, rows * kv_heads) : most_workers;
  }

  WorkspaceShape WithRows(int64_t count) const {
    WorkspaceShape some = *this;
    some.rows = count;
    return some;
  }

  // A call with more rows than fit is run in several launches. Zero if not even one row fits.
  int64_t RowsPerLaunch() const {
    if (has_mask) return Fits() ? rows : 0;
    int64_t count = rows;
    while (count > 1 && !WithRows(count).Fits()) count = CeilDiv<int64_t>(count, 2);
    return WithRows(count).Fits() ? count : 0;
  }

  // Whether the call fits into one launch.
  bool Fits() const {
    // Spans beside ids are mostly spare, and cost less to sort.
    constexpr int64_t kMaxCount = 1 << 28, kMaxSpansBesideIds = 1 << 16;
    const int64_t most_sequences = has_ids ? kMaxSpansBesideIds : kMaxSortedSequences;
    const bool fits_queue = spans ? sequences() <= most_sequences : !has_ids || has_mask;
    return fits_queue &&
           std::max({rows * q_len, rows * kv_len, MostTiles() * group, PassBlocks()}) <= kMaxCount;
  }

  // Each sequence may end in a partly filled tile.
  int64_t MostTiles() const {
    return (rows * (kv_len / sizes.key_tile()) + sequences()) * kv_heads;
  }

  int64_t PassBlocks() const {
    const int64_t blocks = CeilDiv<int64_t>(rows * q_len, sizes.pass_tokens()) *
                           CeilDiv<int64_t>(kv_heads * group, kPassHeads);
    return CeilDiv<int64_t>(blocks, 16) * 16;
  }

  int64_t SlotBytes() const { return sizes.key_tile() * 2 * (sizes.head + sizes.value); }

  // So many slots keep the workspace under cuDNN's. That has a float32 dquery, and the gradients of
  // key and value for each head of a group.
  int64_t MostSlots() const {
    if (owns_rows) return 0;
    constexpr int64_t kItemsPerWorker = 4;
    const int64_t tiles = rows * kv_len * kv_heads / sizes.key_tile();
    // Enough tiles of known lengths leave only the last wave to split.
    const bool is_plenty =
        !spans && !has_lengths && !has_mask && tiles >= kItemsPerWorker * most_workers;
    Params p{};
    SpanParams runs{};
    const int64_t spare = rows * q_len * kv_heads * group * (4 * sizes.head + 4) -
                          int64_t(LayOutWorkspace(nullptr, 0, p, runs));
    constexpr int64_t kListedBytes = 128;  // More than a split takes in the queue.
    const int64_t affordable =
        (spare + (group > 1) * tiles * group * SlotBytes()) / (SlotBytes() + kListedBytes);
    // More would outweigh the rest of an ungrouped call's workspace.
    const bool is_light = group == 1 && q_len <= kv_len;
    const int64_t per_worker = is_plenty || is_light ? 1 : has_mask ? 2 : kItemsPerWorker;
    return Clamp(affordable, 0, per_worker * most_workers);
  }

  Jobs JobsOf(const Params& p) const {
    constexpr int kLeastSplitSteps = 8;
    Jobs jobs{};
    jobs.heads = rows * kv_heads, jobs.group = group;
    jobs.strips = CeilDiv<int64_t>(kv_len, kStripTokens);
    jobs.width = sizes.key_tile() / kStripTokens;
    (p.mask.differs_within_group ? jobs.in_series : jobs.at_each_step) = group;
    jobs.by_rows = p.goes_by_rows * rows;
    jobs.step_tokens = kQueryTile;
    jobs.least_steps = kLeastSplitSteps, jobs.most_slots = p.most_slots;
    jobs.section = std::max(2 * p.workers / jobs.PerHead(), 1);
    jobs.keeps_order = is_ordered;
    if (is_ordered) {
      const int64_t causal_steps = q_len / kQueryTile * group / 2;
      jobs.section = std::max(jobs.section, OrderedSection(p.workers, causal_steps));
    }
    jobs.lead = 1.1;  // More would mix more heads than L2 holds.
    return jobs;
  }

  // Points `p` into the workspace, and returns the size of that.
  size_t LayOutWorkspace(void* workspace, int64_t slots, Params& p, SpanParams& runs) const {
    Arena arena(workspace);
    p.rows = rows, p.kv_heads = kv_heads, p.group = group, p.q_len = q_len, p.kv_len = kv_len;
    p.most_slots = slots, p.pass_blocks = PassBlocks();
    if (owns_rows) {
      p.queue = arena.Take<WorkQueue>(1);
    } else if (has_mask) {
      LayOut(p.jobs = JobsOf(p), arena);
      p.queue = reinterpret_cast<WorkQueue*>(p.jobs.queue);
    } else {
      p.queue = arena.Take<WorkQueue>(1);
      p.items = arena.Take<WorkItem>(MostTiles() + slots);
      p.slots = arena.Take<Slot>(slots);
    }
    p.split_gradients = arena.Take<char>(slots * SlotBytes());
    if (cuts_runs()) LayOut(runs, rows, q_len, spans, arena);
    p.findings = arena.Take<uint8_t>(p.pass_blocks);
    p.headroom = arena.Take<float>(1);
    const int64_t queries = p.PlaceOfQuery(p.heads(), 0);
    p.offsets = arena.Take<Offsets>(queries);
    p.drop_records = arena.Take<DropRecord>(has_dropout * queries);
    p.lses = arena.Take<float>(queries + kQueryTile);  // Read in whole tiles.
    p.lse_remainders = arena.Take<float>(queries + kQueryTile);
    p.additions = arena.Take<int32_t>(is_ordered * queries);
    const int chunks = leaves_dquery ? 0 : sizes.chunks() - sizes.chunks_in_place();
    const int64_t owned = (kv_len > sizes.key_tile()) * Workers() * p.owned_tiles() * kQueryTile;
    p.sums =
        arena.Take<char>((owns_rows ? owned * sizes.chunks() : queries * chunks) * kChunkBytes);
    return arena.bytes();
  }

  // The size serves every launch. The last may have fewer rows and yet more slots.
  size_t WorkspaceBytes() const {
    const auto bytes = [&](int64_t count) {
      Params p{};
      SpanParams runs{};
      return WithRows(count).LayOutWorkspace(nullptr, WithRows(count).MostSlots(), p, runs);
    };
    const int64_t most = RowsPerLaunch();
    return std::max(bytes(most), bytes((rows - 1) % most + 1));
  }
};

}  // namespace jax_fattn::hopper::backward
