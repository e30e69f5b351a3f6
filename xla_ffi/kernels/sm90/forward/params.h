// What the host and the kernels of the Hopper forward agree on.
#pragma once

#include "xla_ffi/kernels/attention/dropout.h"
#include "xla_ffi/kernels/attention/remainders.h"
#include "xla_ffi/kernels/attention/score.h"
#include "xla_ffi/kernels/attention/sequences.h"
#include "xla_ffi/kernels/common/queue.h"
#include "xla_ffi/kernels/common/type.h"
#include "xla_ffi/kernels/sm90/schedule/params.h"
#include "xla_ffi/kernels/sm90/tensor_map.h"

namespace jax_fattn::hopper::forward {

// A unit is what one warpgroup attends at a time: this many queries of one head. An item has a unit
// for each warpgroup, all of one key/value head.
inline constexpr int kUnitQueries = kStripTokens;

inline constexpr int kSharedBytes = 227 << 10;
inline constexpr int kPrepareThreads = 1024, kMergeThreads = 512;

struct Tiling {
  int warpgroups;
  int keys;  // So many are in a tile.
  int query_stages, key_stages, value_stages;
  bool holds_query;  // The query stays in registers.
};

constexpr int BitColumns(int keys) { return CeilDiv(keys, 32) * 32; }

// A sequence that has queries, at its place in the queue.
struct alignas(32) Queued {
  int32_t first_item, end_item;
  int32_t row;
  int32_t first_query, queries, first_key, keys;
  int32_t compares_ids;
};

struct Params {
  Sequences sequences;
  // [row, token], or with a mask [row, {keys, queries}]. Only equal ones attend, and no negative
  // ones.
  RowValues ids;
  int32_t* is_mixed;  // [row, span], beside ids: the span has several.
  int32_t rows, kv_heads, group, q_len, kv_len, value_size;
  int32_t warpgroups;
  int32_t items;  // If the host knows them. Then `order` is null.
  ScoreParams score;
  Dropout dropout;
  bool goes_by_rows;  // See HeadByRows.

  const float* sinks;  // [row, head], or null.
  void* out;
  float *lse, *max_logits;  // [row, head, token], or null. Neither counts the sink.
  Remainders remainders;

  WorkQueue* queue;  // It is null if the items are so few that they are dealt out in advance.
  Queued* order;     // It has 32 spare entries.

  // With a mask, its jobs are the items.
  Mask mask;
  JobLists lists;
  int32_t way;
  // The results of the splits of split jobs, by [slot, unit, query]. They count no sink.
  float* split_out;
  Totals* split_totals;

  RowValues descale;  // [row, {query, key, value}] of float32, for FP8 inputs.

  int ItemsPerHead(int queries) const {
    return CeilDiv<uint32_t>(CeilDiv(queries, kUnitQueries) * group, warpgroups);
  }
};

struct MergeParams {
  Params p;
  Type type;
};

struct MainParams {
  TensorMap query, key, value, bits, bias;
  Params p;
  TensorMap query_scales, records;  // See eight_bits/params.h.
};

}  // namespace jax_fattn::hopper::forward
