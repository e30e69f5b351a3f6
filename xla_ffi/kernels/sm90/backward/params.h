// What the host and the kernels of the Hopper backward agree on.
#ifndef XLA_FFI_KERNELS_SM90_BACKWARD_PARAMS_H_
#define XLA_FFI_KERNELS_SM90_BACKWARD_PARAMS_H_

#include "xla_ffi/kernels/common/queue.h"
#include "xla_ffi/kernels/common/sequences.h"
#include "xla_ffi/kernels/common/tensor_map.h"
#include "xla_ffi/kernels/sm90/jobs/params.h"

namespace jax_fattn::hopper {

inline constexpr int kKeyTile = 128;
inline constexpr int kQueryTile = 64;

inline constexpr int kMainThreads = 512;
inline constexpr int kMainSharedBytes = 227 << 10;

// The passes before and after the main kernel give each thread 8 features of a few heads.
inline constexpr int kPassThreads = 256;
inline constexpr int kPassHeads = 4;
constexpr int PassTokens(int head_size) { return kPassThreads * 8 / head_size; }

// Sequences are sorted by comparing each with all others.
inline constexpr int kMaxSortedSequences = 8192;

// One tile of keys of one key/value head, and the queries that see any of it, or a part of them.
struct alignas(16) WorkItem {
  int32_t row, kv_head;
  int32_t first_key, keys;
  int32_t first_query, queries;
  int32_t lowest, highest;        // Bounds on a visible key's index less its query's, both from 0.
  int32_t start_tile, tile_step;  // The order of the query tiles, which wraps around.
  int32_t compares_ids;           // Its sequence holds more than one segment id.
  int32_t partial;                // Where a part puts its gradients. Negative for a whole tile.
};

// Whose share of dkey and dvalue a partial holds. The parts of a tile have consecutive partials.
struct Partial {
  int32_t row, kv_head, first_key, keys;
  int32_t part, parts;
};

// What is subtracted from a query's two dot products with every key: the residual over the scale,
// and delta, the dot product of out and dout less the residual's cotangent. Each is negated, and
// split into three bfloat16.
struct alignas(16) Offsets {
  uint16_t terms[8];
};
enum OffsetKind { kResidual, kDelta };
inline constexpr int kTermsPerOffset = 3;

struct Params {
  Sequences sequences;
  RowValues ids;  // [row, {keys, queries}, token]. Within a sequence, only equal ones attend.
  int32_t rows, kv_heads, group, q_len, kv_len;
  int32_t workers;  // Blocks of the main kernel.
  int32_t most_partials;
  float scale;
  bool has_dead_keys;

  const void *out, *dout;
  const float *residual, *dresidual;  // [row, head, token]. The second may be null.
  bool has_residual_by_token;         // It is [row, token, head] instead.
  void *dquery, *dkey, *dvalue;

  // The workspace.
  WorkQueue* queue;
  WorkItem* items;
  Partial* partials;
  char* partial_gradients;  // [partial, {dkey, dvalue}, key of the tile, feature]
  Offsets* offsets;         // [row, head, token]
  char* sum_halves[2];      // See query_sum.cuh.

  // With a mask, its jobs take the place of `items` and `partials`.
  Mask mask;
  Jobs jobs;
};

struct MainParams {
  TensorMap query, key, value, dout, bits;
  Params p;
};

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_KERNELS_SM90_BACKWARD_PARAMS_H_
