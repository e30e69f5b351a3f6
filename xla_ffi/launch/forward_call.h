// A call for the Hopper forward: the shapes, options and buffers of this device's shard.
#pragma once

#include <algorithm>
#include <vector>

#include "xla_ffi/kernels/sm90/forward/params.h"
#include "xla_ffi/launch/jobs.h"
#include "xla_ffi/launch/terms.h"
#include "xla_ffi/runtime/arena.h"
#include "xla_ffi/runtime/types.h"

namespace jax_fattn::hopper::forward {

struct Way {
  Tiling tiling;
  int64_t step_time;  // Of a block, beside the other way's.
};

// What tells one compiled kernel from another.
struct Configuration {
  Type type;
  int64_t head_size, value_size;               // Multiples of 8.
  bool has_cap, has_ids, has_mask, finds_max;  // With a mask, ids count as a part of it.
  TermKinds terms;
  std::vector<Way> ways;  // A kernel for each. A mask may have two, of which the device picks one.
  bool keeps_remainders = false;
};

// The parts of a workspace. Rows never need more together than apart, so a lowering that asks for
// one row's size serves any shard.
struct Scratch {
  // `per_row` counts the sequences whose lengths only the device knows.
  Scratch(void* workspace, int64_t rows, int64_t per_row, bool has_ids) {
    Arena arena(workspace);
    queue = arena.Take<WorkQueue>(1);
    if (per_row) order = arena.Take<Queued>(rows * per_row + 32);
    if (has_ids) {
      spans = arena.Take<int32_t>(rows * per_row * 4);
      seen = arena.Take<int32_t>(rows * per_row * 2);
      is_mixed = arena.Take<int32_t>(rows);
    }
    bytes = arena.bytes();
  }

  WorkQueue* queue;
  Queued* order = nullptr;
  int32_t *spans = nullptr, *seen = nullptr, *is_mixed = nullptr;
  size_t bytes;
};

struct Call {
  Configuration configuration;
  int64_t rows, kv_heads, group;
  Sequences sequences;
  RowValues ids;
  Mask mask;
  Terms terms;
  int64_t capacity;  // Spans for each row with ids.
  double scale, soft_cap;

  char *query, *key, *value, *out;  // [row, token, head, feature]
  const float* sinks;               // As in Params, like the rest.
  float *lse, *max_logits;
  Remainders remainders;

  // Those whose lengths only the device knows.
  int64_t SequencesPerRow() const {
    const bool has_lengths = sequences.lengths[kQuerySide].data || sequences.lengths[kKeySide].data;
    return ids.data ? capacity : sequences.spans.data ? sequences.per_row : has_lengths;
  }

  // The kernels count in 32 bits.
  bool IsCountable() const {
    const int64_t queries = sequences.tokens[kQuerySide] * kv_heads * group;
    return rows * std::max<int64_t>({queries, sequences.tokens[kKeySide], SequencesPerRow()}) <=
           1 << 30;
  }

  Scratch ScratchIn(void* workspace) const {
    return {workspace, rows, SequencesPerRow(), ids.data != nullptr};
  }
};

}  // namespace jax_fattn::hopper::forward
