// A call for the Hopper engine: the shapes, options and buffers of this device's shard.
#ifndef XLA_FFI_HOPPER_CALL_H_
#define XLA_FFI_HOPPER_CALL_H_

#include <algorithm>
#include <vector>

#include "xla_ffi/hopper/shape.h"
#include "xla_ffi/runtime/types.h"

namespace jax_fattn::hopper {

// What tells one compiled kernel from another.
struct Configuration {
  Type type;
  int64_t head_size;
  bool has_mask = false;

  bool Exists() const {
    return (type == Type::kF16 || type == Type::kBF16) && (head_size == 64 || head_size == 128);
  }
};

struct Call {
  Configuration configuration;
  int64_t rows, kv_heads, group;
  Sequences sequences;
  RowValues ids;
  Mask mask;
  double scale;

  // [row, token, head, feature]
  char *query, *key, *value, *out, *dout, *dquery, *dkey, *dvalue;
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
            ids.data != nullptr,
            configuration.has_mask};
  }

  bool IsSupported() const { return configuration.Exists() && shape().RowsPerLaunch() > 0; }

  // Nearly always just itself.
  std::vector<Call> Launches() const {
    std::vector<Call> launches;
    const Shape all = shape();
    const int64_t most = all.RowsPerLaunch(), vector_bytes = 2 * all.head_size;
    for (int64_t first = 0; first < rows; first += most) {
      Call& part = launches.emplace_back(*this);
      part.rows = std::min(most, rows - first);
      const int64_t queries = first * all.q_len * kv_heads * group,
                    keys = first * all.kv_len * kv_heads;
      for (char** data : {&part.query, &part.out, &part.dout, &part.dquery})
        *data += queries * vector_bytes;
      for (char** data : {&part.key, &part.value, &part.dkey, &part.dvalue})
        *data += keys * vector_bytes;
      part.residual += queries;
      if (dresidual) part.dresidual += queries;
      Sequences& extents = part.sequences;
      for (RowValues* values :
           {&extents.lengths[0], &extents.lengths[1], &extents.spans, &extents.window, &part.ids}) {
        values->data += first * values->stride;  // An absent one has no stride.
      }
    }
    return launches;
  }
};

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_HOPPER_CALL_H_
