// A call for the Hopper engine: the shapes, options and buffers of this device's shard.
#pragma once

#include <algorithm>
#include <vector>

#include "xla_ffi/launch/shape.h"
#include "xla_ffi/launch/terms.h"
#include "xla_ffi/runtime/types.h"

namespace jax_fattn::hopper {

// What tells one compiled kernel from another.
struct Configuration {
  Type type;
  int64_t head_size, value_size;
  bool has_mask = false, has_cap = false;
  bool is_ordered = false;  // Equal calls give equal bits.
  TermKinds terms = {};
  bool stores_dbias = false;  // Of every row, head and query, with the keys padded to 8.

  bool Exists() const {
    const auto fits = [](int64_t size) { return size > 0 && size <= 256 && size % 8 == 0; };
    return (type == Type::kF16 || type == Type::kBF16) && fits(head_size) && fits(value_size);
  }
};

struct Call {
  Configuration configuration;
  int64_t rows, kv_heads, group;
  Sequences sequences;
  RowValues ids;
  Mask mask;
  Terms terms;
  Matrices<int32_t> tickets;
  double scale, soft_cap;

  // [row, token, head, feature]
  char *query, *key, *value, *out, *dout, *dquery, *dkey, *dvalue;
  const float *lse, *dlse;  // As in Params.
  Remainders remainders;
  bool has_lse_by_token;
  char* dbias;
  QueryScalars* scalars;

  Shape shape() const {
    return {rows,
            sequences.tokens[kQuerySide],
            sequences.tokens[kKeySide],
            kv_heads,
            group,
            {int(configuration.head_size), int(configuration.value_size)},
            sequences.spans.data ? sequences.per_row : 0,
            sequences.lengths[kQuerySide].data || sequences.lengths[kKeySide].data,
            ids.data != nullptr,
            configuration.has_mask,
            configuration.is_ordered,
            configuration.terms.has_dropout};
  }

  bool IsSupported() const { return configuration.Exists() && shape().RowsPerLaunch() > 0; }

  int64_t DBiasLineBytes() const { return CeilDiv<int64_t>(sequences.tokens[kKeySide], 8) * 16; }

  // Nearly always just itself.
  std::vector<Call> Launches() const {
    std::vector<Call> launches;
    const Shape all = shape();
    const int64_t most = all.RowsPerLaunch();
    for (int64_t first = 0; first < rows; first += most) {
      Call& launch = launches.emplace_back(*this);
      launch.rows = std::min(most, rows - first);
      const int64_t queries = first * all.q_len * kv_heads * group,
                    keys = first * all.kv_len * kv_heads;
      for (char** data : {&launch.query, &launch.dquery}) *data += queries * 2 * all.sizes.head;
      for (char** data : {&launch.out, &launch.dout}) *data += queries * 2 * all.sizes.value;
      for (char** data : {&launch.key, &launch.dkey}) *data += keys * 2 * all.sizes.head;
      for (char** data : {&launch.value, &launch.dvalue}) *data += keys * 2 * all.sizes.value;
      for (const float** data : {&launch.lse, &launch.dlse}) *data += *data ? queries : 0;
      for (float** data : {&launch.remainders.factor, &launch.remainders.lse})
        *data += *data ? queries : 0;
      launch.remainders.out += remainders.out ? queries * all.sizes.value : 0;
      launch.dbias += dbias ? queries * DBiasLineBytes() : 0;
      launch.scalars += scalars ? queries : 0;
      launch.terms.first_head = first * kv_heads * group;
      launch.terms.slopes += terms.slopes ? launch.terms.first_head : 0;
      launch.terms.seeds += terms.seeds ? launch.terms.first_head : 0;
      Sequences& extents = launch.sequences;
      for (RowValues* values : {&extents.lengths[0], &extents.lengths[1], &extents.spans,
                                &extents.window, &launch.ids, &launch.terms.scales}) {
        values->data += first * values->stride;  // An absent one has no stride.
      }
    }
    return launches;
  }
};

}  // namespace jax_fattn::hopper
