// A call for the Hopper engine: the shapes, options and buffers of this device's shard.
#ifndef XLA_FFI_HOPPER_CALL_H_
#define XLA_FFI_HOPPER_CALL_H_

#include "xla_ffi/hopper/shape.h"
#include "xla_ffi/runtime/types.h"

namespace jax_fattn::hopper {

// What tells one compiled kernel from another.
struct Configuration {
  Type type;
  int64_t head_size;

  bool Exists() const {
    return (type == Type::kF16 || type == Type::kBF16) && (head_size == 64 || head_size == 128);
  }
};

struct Call {
  Configuration configuration;
  int64_t rows, kv_heads, group;
  Sequences sequences;
  RowValues ids;
  double scale;

  // [row, token, head, feature]
  void *query, *key, *value, *out, *dout, *dquery, *dkey, *dvalue;
  const float *residual, *dresidual;  // As in Params.
  bool has_residual_by_token;

  Shape shape() const {
    return {rows,
            sequences.tokens[kQuerySide],
            sequences.tokens[kKeySide],
            kv_heads,
            group,
            configuration.head_size,
            sequences.spans.data ? sequences.per_row : 0,
            sequences.lengths[kQuerySide].data || sequences.lengths[kKeySide].data,
            ids.data != nullptr};
  }

  bool IsSupported() const { return configuration.Exists() && shape().Fits(); }
};

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_HOPPER_CALL_H_
