// The argument of each kernel in kernels.cu.
#pragma once

#include "xla_ffi/kernels/attention/score.h"

namespace jax_fattn {

inline constexpr int kBlockSize = 256;
inline constexpr int kLanesPerToken = 8;
inline constexpr int kRaggedTensors = 5;  // Query, key, value, output, lse.

// Values that cuDNN reads from device memory, each at the alignment it expects.
struct LaunchScalars {
  alignas(16) uint32_t seed[2];
  alignas(16) int64_t seed_offset;
  struct alignas(16) {
    float value;
  } descale[3], descale_probs, scale_probs, scale_out, amax_probs, amax_out;
};

// Zeroes the tokens that take no part in attention, which cuDNN may leave unwritten.
struct ClearDeadTokens {
  static constexpr const char* kName = "clear_dead_tokens";
  Sequences sequences;
  int64_t rows;
  struct Target {
    void* data;
    int64_t token_bytes;
    int side;
  } targets[3];
  int target_count;
  bool skips_padding;
  float* lse;  // Set to -inf for dead queries.
  int64_t heads, lse_head_stride, lse_token_stride;
};

// Writes the lengths, ragged offsets and scalars of one cuDNN launch.
struct PrepareLaunch {
  static constexpr const char* kName = "prepare_launch";
  Sequences sequences;
  int64_t first_row, first_sequence, count;
  int32_t* lengths[2];
  int64_t* offsets[kRaggedTensors];
  int64_t token_strides[kRaggedTensors];
  const uint32_t* seed;
  const float* descale;
  LaunchScalars* scalars;
  ClearDeadTokens clear;  // Saves a launch, where cuDNN will not write to the dead tokens after it.
};

// Zeroes the output of each query and head of a launch whose keys a bias hides, and sets its
// lse to -inf.
struct ClearMaskedRows {
  static constexpr const char* kName = "clear_masked_rows";
  float* lse;  // [rows, heads, tokens]
  void* out;   // [rows, tokens, heads, head_bytes]
  int64_t heads, head_bytes;
  int64_t first_row, rows, first_head, own_heads;
  Sequences sequences;
  RowValues ids;
  // They start at the launch's first row and head. With none, the lse alone decides.
  struct Addend {
    const void* data;
    int64_t row_stride, head_stride, token_stride;
    bool is_wide;
  } addends[3];
  int addend_count;
  bool is_bfloat16;
};

// Copies lses between a slice of the caller's buffer and the packed form that cuDNN needs.
struct RepackLse {
  static constexpr const char* kName = "repack_lse";
  float* strided;
  float* packed;
  int64_t batch, heads, tokens, batch_stride, head_stride;
  bool to_packed;
};

// Adds one launch's dbias [planes, depth, width], summed over depth, into a running total.
struct AccumulateDBias {
  static constexpr const char* kName = "accumulate_dbias";
  const uint16_t* part;
  float* total;
  uint16_t* result;
  int64_t planes, depth, width;
  bool is_first, is_last, is_bfloat16;
};

}  // namespace jax_fattn
