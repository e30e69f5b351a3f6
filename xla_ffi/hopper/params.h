// What the host and the kernels of the Hopper backward agree on.
#ifndef XLA_FFI_HOPPER_PARAMS_H_
#define XLA_FFI_HOPPER_PARAMS_H_

#include <cstdint>

#include "xla_ffi/sequences.h"

namespace jax_fattn::hopper {

inline constexpr int kKeyTile = 128;
inline constexpr int kQueryTile = 64;
inline constexpr int kPanelWidth = 64;  // Features in a row of 128 bytes, the swizzle's span.
inline constexpr int kChunkWidth = 16;  // Features that are adjacent in the dquery accumulator.

inline constexpr int kMainThreads = 512;
inline constexpr int kMainSharedBytes = 227 << 10;

// The passes before and after the main kernel give each thread 8 features of a few heads.
inline constexpr int kPassThreads = 256;
inline constexpr int kPassHeads = 4;
JAX_FATTN_ANYWHERE constexpr int PassTokens(int head_size) { return kPassThreads * 8 / head_size; }

// One tile of keys of one key/value head, and the queries that see any of it.
struct alignas(16) WorkItem {
  int32_t row, kv_head;
  int32_t first_key, keys;
  int32_t stored_keys;  // Includes a dense row's padding, which gets zeros.
  int32_t first_query, queries;
  int32_t lowest, highest;        // Bounds on a visible key's index less its query's, both from 0.
  int32_t start_tile, tile_step;  // The order of the query tiles, which wraps around.
};

// What is subtracted from a query's two dot products with every key: the residual over the scale,
// and delta, the dot product of out and dout. Each is negated, and split into three bfloat16.
struct alignas(16) Offsets {
  uint16_t terms[8];
};
enum OffsetKind { kResidual, kDelta };
inline constexpr int kTermsPerOffset = 3;

struct WorkQueue {
  int32_t next, count;
};

struct Params {
  Sequences sequences;
  int32_t rows, kv_heads, group, q_len, kv_len;
  int32_t workers;  // Blocks of the main kernel.
  float scale;

  const void *out, *dout;
  const float* residual;
  void *dquery, *dkey, *dvalue;

  // The workspace.
  WorkQueue* queue;
  WorkItem* items;
  Offsets* offsets;   // [row, head, token]
  float* dquery_sum;  // [row, head, chunk, token, kChunkWidth], in the tensor cores' order.
};

// A CUtensorMap.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

struct MainParams {
  TensorMap query, key, value, dout;
  Params p;
};

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_HOPPER_PARAMS_H_
