// Stands in for the Hopper forward's kernels: naive loops over the call that they would get.
#include <cmath>
#include <vector>

#include "tests/native/host_floats.h"
#include "tests/native/host_hopper.h"
#include "xla_ffi/launch/forward.h"
#include "xla_ffi/launch/forward_jobs.h"

namespace jax_fattn::hopper::forward {
namespace {

Floats Get(const Call& call, const char* data, int64_t vector, int64_t size) {
  return LoadVector(data, vector * size, size, call.configuration.type);
}

std::vector<int64_t> KeysOf(const Call& call, int64_t row, int64_t head, int64_t token) {
  const Sequences& all = call.sequences;
  const int64_t index = all.IndexAt(row, token, kQuerySide);
  const Extent queries = all.Get(row, index, kQuerySide);
  if (token < queries.start || token >= queries.start + queries.length) return {};
  const Extent seen =
      InBand(all, row, token - queries.start, queries, all.Get(row, index, kKeySide));
  const int32_t* ids = call.ids.data + row * call.ids.stride;
  const int64_t own_id = token + (call.configuration.has_mask ? all.tokens[kKeySide] : 0);
  std::vector<int64_t> keys;
  for (int64_t j = seen.start; j < seen.start + seen.length; ++j) {
    const bool ids_agree = !call.ids.data || (ids[j] >= 0 && ids[j] == ids[own_id]);
    if (IsUnmasked(call.mask, kQuerySide, head, token, j, ids_agree)) keys.push_back(j);
  }
  return keys;
}

void AttendWithHead(const Call& call, int64_t row, int64_t head) {
  const Configuration& c = call.configuration;
  const int64_t q_len = call.sequences.tokens[kQuerySide], kv_len = call.sequences.tokens[kKeySide];
  const int64_t heads = call.kv_heads * call.group;
  const double scale = call.scale * TracedScale(call.terms.scales, row);
  std::vector<Floats> keys, values;
  for (int64_t j = 0; j < kv_len; ++j) {
    const int64_t at = (row * kv_len + j) * call.kv_heads + head / call.group;
    keys.push_back(Get(call, call.key, at, c.head_size));
    values.push_back(Get(call, call.value, at, c.value_size));
  }
  for (int64_t i = 0; i < q_len; ++i) {
    const int64_t at = (row * q_len + i) * heads + head, scalar = (row * heads + head) * q_len + i;
    const Floats query = Get(call, call.query, at, c.head_size);
    const std::vector<int64_t> seen = KeysOf(call, row, row * heads + head, i);
    const Sequences& all = call.sequences;
    const int64_t index = all.IndexAt(row, i, kQuerySide);
    const QueryTerms terms(c.terms, call.terms, row * heads + head, i,
                           all.Get(row, index, kQuerySide), all.Get(row, index, kKeySide));
    std::vector<Attended::Key> weighed;
    float peak = -INFINITY;
    bool is_shown = false;
    for (int64_t j : seen) {
      const float dot = scale * Dot(query, keys[j]);
      const float logit =
          (c.has_cap ? call.soft_cap * std::tanh(dot / call.soft_cap) : dot) + terms.Addend(j);
      weighed.push_back({logit, terms.Kept(j), &values[j]});
      peak = std::max(peak, logit), is_shown |= !(terms.Bias(j) < kMaskingBias);
    }
    if (!is_shown) weighed.clear();
    const float sink = call.sinks ? call.sinks[row * heads + head] : -INFINITY;
    Attended(weighed, c.value_size, sink).StoreIn(call, c.type, at, scalar);
    if (call.max_logits) call.max_logits[scalar] = peak;
  }
}

}  // namespace

void Run(const Call& call, Stream, const Workspace& workspace) {
  const bool has_mask = call.configuration.has_mask;
  if (workspace.bytes < (has_mask ? JobBytes(call, 0) : call.ScratchIn(nullptr).bytes)) {
    throw std::runtime_error("the lowering gave this shard too small a workspace");
  }
  for (int64_t row = 0; row < call.rows; ++row) {
    for (int64_t head = 0; head < call.kv_heads * call.group; ++head)
      AttendWithHead(call, row, head);
  }
  Record("forward", call);
}

}  // namespace jax_fattn::hopper::forward
