// A call for cuDNN: the shapes, options and buffers of this device's shard.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "xla_ffi/cudnn/problem.h"
#include "xla_ffi/kernels/attention/sequences.h"

namespace jax_fattn::cudnn {

// A bias-like buffer, which may be shared along any batch axis, the heads and the queries.
struct LogitsOperand {
  char* data = nullptr;
  Type type = Type::kNone;
  std::vector<int64_t> batch_strides;
  int64_t head_stride = 0, token_stride = 0;
  int64_t bytes = 0;
  bool has_spare_copies = false;  // A shared axis is longer than one; only its first entry counts.
};

struct Call {
  // The options, the head sizes and the lengths. Slicing fills in the rest.
  Problem problem;
  std::vector<int64_t> batch_dims;
  int64_t mapped_dims = 0;  // No launch with dropout or FP8 spans these first batch dimensions.
  int64_t block_rows = 0, block_heads = 0;  // If set, launches stay inside blocks of this size.
  int64_t rows = 0, kv_heads = 0, group = 0;
  bool mask_padding = false;    // Give cuDNN lengths even where they are all full.
  bool trusts_padding = false;  // cuDNN zeroes the tokens past a length, unless a row is empty.
  bool masks_by_bias_alone = false;  // In v1, any lse below kMaskingBias masks its query.

  char *query = nullptr, *key = nullptr, *value = nullptr, *out = nullptr;
  char *dout = nullptr, *dquery = nullptr, *dkey = nullptr, *dvalue = nullptr;
  float* lse = nullptr;
  std::array<LogitsOperand, kMaxAddends> addends;
  LogitsOperand dbias;
  Sequences sequences;
  RowValues ids, seeds, descale, page_table;

  int64_t q_heads() const { return kv_heads * group; }
  bool is_ragged() const { return sequences.spans.data != nullptr; }
  // The element at which `operand` starts for a row of the flattened batch.
  int64_t RowOffset(const LogitsOperand& operand, int64_t row) const {
    int64_t offset = 0;
    for (size_t axis = batch_dims.size(); axis-- > 0; row /= batch_dims[axis]) {
      offset += row % batch_dims[axis] * operand.batch_strides[axis];
    }
    return offset;
  }
};

}  // namespace jax_fattn::cudnn
