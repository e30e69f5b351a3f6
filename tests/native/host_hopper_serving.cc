// Stands in for the decode kernels: naive loops over the call that they would get.
#include <cmath>
#include <vector>

#include "tests/native/host_floats.h"
#include "tests/native/host_hopper.h"
#include "xla_ffi/launch/serving.h"

namespace jax_fattn::hopper::decode {
namespace {

struct Key {
  int64_t place, distance;  // In the pool, and from the query's position.
};

std::vector<Key> KeysOf(const Params& p, int64_t row, int64_t index, int64_t token) {
  const Extent queries = p.sequences.Get(row, index, kQuerySide);
  const Extent keys = p.sequences.Get(row, index, kKeySide);
  const int64_t sequence = row * p.sequences.per_row + index, position = token - queries.start;
  if (position < 0 || position >= queries.length) return {};
  std::vector<Key> places;
  const Extent seen = InBand(p.sequences, sequence, position, queries, keys);
  for (int64_t j = seen.start; j < seen.start + seen.length; ++j) {
    const int64_t draft = j - (keys.length - queries.length);
    if (p.drafts && draft >= 0 && std::max(draft, position) < p.draft_tokens &&
        !p.drafts[sequence * p.drafts_stride + position * p.draft_tokens + draft])
      continue;
    const int64_t page =
        p.table.data ? p.table.data[sequence * p.table.stride + p.page_size.Quotient(j)] : row;
    places.push_back({Clamp(page, 0, p.pages - 1) * p.page_size.value + p.page_size.Remainder(j),
                      std::abs(position - (p.counts_from_end ? draft : j))});
  }
  return places;
}

void Attend(const Call& call, int64_t row, int64_t token, int64_t head) {
  const Configuration& c = call.configuration;
  const Params& p = call.params;
  const int64_t index = p.sequences.IndexAt(row, token, kQuerySide), heads = p.kv_heads * p.group;
  const auto factor = [&](int of_value) {
    const int32_t* own = p.factors.data + (row * p.sequences.per_row + index) * p.factors.stride;
    return p.factors.data ? BitCast<float>(own[2 * head + of_value]) : 1;
  };
  const int64_t at = (row * p.q_len + token) * heads + head;
  const Floats query = LoadVector(p.query, at * c.head_size, c.head_size, c.type);
  std::vector<Floats> values;
  Floats logits;
  const float scale = p.scale * TracedScale(p.scales, row * p.sequences.per_row + index);
  const int32_t* slopes = p.slopes.data + (row * p.sequences.per_row + index) * p.slopes.stride;
  for (const auto [place, distance] : KeysOf(p, row, index, token)) {
    const int64_t vector = place * p.kv_heads + head / p.group;
    const Floats key = LoadVector(p.key, vector * c.head_size, c.head_size, c.stored);
    const int64_t value_stride = c.shares_pool ? c.head_size : c.value_size;
    values.push_back(LoadVector(p.value, vector * value_stride, c.value_size, c.stored));
    const float logit = scale * factor(0) * Dot(query, key);
    logits.push_back(c.has_cap ? p.soft_cap * std::tanh(logit / p.soft_cap) : logit);
    if (c.has_slopes) logits.back() -= BitCast<float>(slopes[head]) * distance;
  }
  std::vector<Attended::Key> keys;
  for (size_t j = 0; j < values.size(); ++j) keys.push_back({logits[j], factor(1), &values[j]});
  Attended(keys, c.value_size, p.sinks ? p.sinks[row * heads + head] : -INFINITY)
      .StoreIn(p, c.type, at, (row * heads + head) * p.q_len + token);
}

}  // namespace

void Run(const Call& call, Stream, const Workspace& workspace) {
  const Params& p = call.params;
  if (WorkspaceBytes(call.sequences(), call.SlotsIn(workspace.bytes), p.value_size) >
      workspace.bytes)
    throw std::runtime_error("the partials overrun the workspace");
  for (int64_t row = 0; row < p.rows; ++row) {
    for (int64_t token = 0; token < p.q_len; ++token) {
      for (int64_t head = 0; head < p.kv_heads * p.group; ++head) Attend(call, row, token, head);
    }
  }
  const std::string pages = p.table.data ? " pages=" + std::to_string(p.page_size.value) : "";
  Record("forward", call.configuration, p, pages + " serving");
}

}  // namespace jax_fattn::hopper::decode
