// What the host and the kernels of the Hopper backward agree on.
#pragma once

#include "xla_ffi/kernels/attention/dropout.h"
#include "xla_ffi/kernels/attention/remainders.h"
#include "xla_ffi/kernels/attention/sequences.h"
#include "xla_ffi/kernels/common/queue.h"
#include "xla_ffi/kernels/sm90/backward/sizes.h"
#include "xla_ffi/kernels/sm90/schedule/params.h"

namespace jax_fattn::hopper::backward {

inline constexpr int kMainSharedBytes = 227 << 10;

// A block can own a row of so many tiles.
inline constexpr int kMostOwnedKeyTiles = 8, kMostOwnedQueryTiles = 32;

// Sequences are sorted by comparing each with all others.
inline constexpr int kMaxSortedSequences = 8192;

// One tile of keys of one key/value head, and the queries that see any of it, or a part of them.
struct alignas(16) WorkItem {
  int32_t row, kv_head;
  int32_t first_key, keys;
  int32_t first_query, queries;
  Edges edges;
  int32_t start_tile, tile_step;  // The order of the query tiles, which wraps around.
  uint16_t compares_ids;          // Its sequence holds more than one segment id.
  uint8_t joins_others;           // It may start at any tile instead.
  uint8_t is_in_series;  // The heads of its group come one after another, not all at each tile.
  int32_t slot;          // The slot where a split puts its gradients. Negative for a whole tile.
};

// Says whose share of dkey and dvalue a slot holds. The splits of a tile have consecutive slots.
struct Slot {
  int32_t row, kv_head, first_key, keys;
  int32_t split, splits;
};

// What is subtracted from a query's two dot products with every key: the lse over the scale,
// and delta, the dot product of out and dout less the lse's cotangent. Each is negated, and
// split into three bfloat16.
struct alignas(16) Offsets {
  uint16_t terms[8];
};
enum OffsetKind { kLse, kDelta, kNoOffset };
inline constexpr int kTermsPerOffset = 3;

// Dropout comes between dP and delta, so a lane needs that itself.
struct alignas(16) DropRecord {
  float delta;
  uint32_t word;
  Seeds seeds;
};

// The heads whose items take turns in an ordered queue. An item then starts a few steps after the
// one that it must follow, and seldom waits.
inline int OrderedSection(int workers, int64_t item_steps) {
  constexpr int kLagSteps = 3;
  return 1 + kLagSteps * workers / (item_steps + 1);
}

struct Params {
  Sequences sequences;
  RowValues ids;  // [row, {keys, queries}, token]. Within a sequence, only equal ones attend.
  const int32_t* is_mixed;  // [row, span], beside ids: the span has several.
  int32_t rows, kv_heads, group, q_len, kv_len;
  int32_t first_row;    // A call may take several launches.
  int32_t workers;      // The blocks of the main kernel, or its pairs of partners.
  int32_t pass_blocks;  // A multiple of 16.
  int32_t most_slots;
  bool has_dead_keys;
  ScoreParams score;
  Dropout dropout;
  bool goes_by_rows;  // See HeadByRows.

  const void *out, *dout;
  const float *lse, *dlse;  // [row, head, token]. The second may be null.
  Remainders remainders;
  bool has_lse_by_token;  // The lse is [row, token, head] instead.
  void *dquery, *dkey, *dvalue;
  // One of these at most. The second is [row, head, token], for the pass that sums a shared dbias.
  void* dbias;
  QueryScalars* scalars;

  // The workspace.
  WorkQueue* queue;
  WorkItem* items;
  Slot* slots;
  char* split_gradients;  // [slot, key of the tile, {dkey, dvalue}]
  char* sums;             // See query_sum.cuh, or own_sum.cuh.
  uint8_t* findings;      // [block of a pass], as Findings::Bits.
  float* headroom;        // The headroom of all blocks, from the main kernel for the last.
  // These have one for each query, at PlaceOfQuery.
  Offsets* offsets;
  DropRecord* drop_records;
  float* lses;  // An lse is infinite for a query with no keys.
  float* lse_remainders;
  int32_t* additions;  // The count of additions to the tile that starts here.

  // The offsets of the sum's chunks that lie in dquery: for a token, and for the one that is eight
  // later.
  bool is_paired;
  int64_t chunk_offsets[2][kMostChunksInPlace];

  // With a mask, its jobs take the place of `items` and `slots`.
  Mask mask;
  Jobs jobs;
  Matrices<int32_t> tickets;  // [tile of keys, cell]: the earlier tiles that have this cell.

  int heads() const { return kv_heads * group; }
  // A block that owns rows has a sum for each of so many tiles.
  int owned_tiles() const { return CeilDiv(q_len, kQueryTile) * group; }
  int padded_tokens() const { return (rows * q_len + 3) & ~3; }
  // The token is counted over all rows.
  int64_t PlaceOfQuery(int head, int token) const {
    return int64_t{head} * padded_tokens() + token;
  }
};

struct MainParams {
  TensorMap query, key, value, dout, bits, bias;
  Params p;
};

}  // namespace jax_fattn::hopper::backward
