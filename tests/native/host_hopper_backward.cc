// Stands in for the Hopper backward's kernels: naive loops over the call that they would get.
#include <vector>

#include "tests/native/host_floats.h"
#include "tests/native/host_hopper.h"
#include "xla_ffi/launch/backward.h"

namespace jax_fattn::hopper {
namespace {

// One key/value head of one row.
class Head {
 public:
  Head(const Call& call, int64_t row, int64_t kv_head)
      : call_(call),
        shape_(call.shape()),
        row_(row),
        kv_head_(kv_head),
        scale_(call.scale * TracedScale(call.terms.scales, row)) {}

  void Run() {
    const auto [size, value_size] = shape_.sizes;
    for (int64_t j = 0; j < shape_.kv_len; ++j) {
      keys_.push_back(Get(call_.key, KeyAt(j), size));
      values_.push_back(Get(call_.value, KeyAt(j), value_size));
    }
    const Floats zeros(size);
    dkeys_.assign(shape_.kv_len, zeros), dvalues_.assign(shape_.kv_len, Floats(value_size));
    for (int64_t head = kv_head_ * call_.group; head < (kv_head_ + 1) * call_.group; ++head) {
      for (int64_t i = 0; i < shape_.q_len; ++i) Put(call_.dquery, QueryAt(head, i), zeros, 1);
      const int64_t bytes = shape_.q_len * call_.DBiasLineBytes();
      if (call_.dbias) std::memset(call_.dbias + (row_ * Heads() + head) * bytes, 0, bytes);
      for (int64_t index = 0; index < call_.sequences.per_row; ++index) {
        const Extent queries = call_.sequences.Get(row_, index, kQuerySide);
        const Extent keys = call_.sequences.Get(row_, index, kKeySide);
        for (int64_t i = 0; i < queries.length; ++i) AddQuery(head, i, queries, keys);
      }
    }
    for (int64_t j = 0; j < shape_.kv_len; ++j) {
      Put(call_.dkey, KeyAt(j), dkeys_[j], scale_), Put(call_.dvalue, KeyAt(j), dvalues_[j], 1);
    }
  }

 private:
  int64_t Heads() const { return call_.kv_heads * call_.group; }
  int64_t QueryAt(int64_t head, int64_t i) const {
    return (row_ * shape_.q_len + i) * Heads() + head;
  }
  int64_t KeyAt(int64_t j) const { return (row_ * shape_.kv_len + j) * call_.kv_heads + kv_head_; }

  Floats Get(const void* data, int64_t vector, int size) const {
    return LoadVector(data, vector * size, size, call_.configuration.type);
  }

  void Put(void* data, int64_t vector, const Floats& x, float factor) const {
    for (size_t d = 0; d < x.size(); ++d) {
      Store(data, vector * x.size() + d, call_.configuration.type, factor * x[d]);
    }
  }

  // A wrong one would hang the kernel, or let its bits vary.
  void CheckTicket(int64_t head, int query, int key) const {
    const auto line = [&](const auto& all, int i) {
      return all.Line(all.IndexOf(row_ * Heads() + head), i);
    };
    const int tile = shape_.sizes.key_tile(), cell = query >> call_.mask.cell_shift;
    if (key % 7) return;  // A sample, to save time.
    const auto has_cell = [&](int first_key) {
      return line(call_.mask.cells, first_key / kStripTokens)[cell / 32].some >> cell % 32 & 1;
    };
    int earlier = 0;
    for (int first = 0; first + tile <= key; first += tile)
      earlier += has_cell(first) || has_cell(first + tile - 1);
    if (line(call_.tickets, key / tile)[cell] != earlier) throw std::runtime_error("a wrong turn");
  }

  void AddQuery(int64_t head, int64_t position, const Extent& queries, const Extent& keys) {
    const int64_t i = queries.start + position, at = QueryAt(head, i);
    const int64_t scalar = (row_ * Heads() + head) * shape_.q_len + i;
    const float lse = call_.lse[call_.has_lse_by_token ? at : scalar];
    const auto [size, value_size] = shape_.sizes;
    const Floats query = Get(call_.query, at, size), dout = Get(call_.dout, at, value_size);
    const QueryScalars own = ScalarsOf(call_, call_.configuration.type, at, scalar, lse, dout);
    if (call_.scalars) call_.scalars[scalar] = own;
    if (lse == -INFINITY) return;
    const QueryTerms terms(call_.configuration.terms, call_.terms, row_ * Heads() + head, i,
                           queries, keys);
    const Extent seen = InBand(call_.sequences, row_, position, queries, keys);
    const int32_t* ids = call_.ids.data + row_ * call_.ids.stride;
    Floats dquery(size);
    for (int64_t j = seen.start; j < seen.start + seen.length; ++j) {
      const bool ids_agree = !call_.ids.data || ids[j] == ids[shape_.kv_len + i];
      if (!IsUnmasked(call_.mask, kKeySide, row_ * Heads() + head, i, j, ids_agree)) continue;
      if (call_.configuration.is_ordered && call_.mask.cells.data) CheckTicket(head, i, j);
      const float logit = scale_ * Dot(query, keys_[j]), cap = call_.soft_cap;
      const double capped = cap ? std::tanh(logit / call_.soft_cap) : 0;
      const float prob =
          Probability((cap ? call_.soft_cap * capped : logit) + terms.Addend(j), own);
      if (prob == 0) continue;
      const float dlogit =
          prob * (Dot(dout, values_[j]) * terms.Kept(j) - own.delta) * (1 - capped * capped);
      if (call_.dbias)
        Store(call_.dbias + scalar * call_.DBiasLineBytes(), j, call_.configuration.type, dlogit);
      AddScaled(dvalues_[j], prob * terms.Kept(j), dout);
      AddScaled(dkeys_[j], dlogit, query);
      AddScaled(dquery, dlogit, keys_[j]);
    }
    Put(call_.dquery, at, dquery, scale_);
  }

  const Call& call_;
  const Shape shape_;
  const int64_t row_, kv_head_;
  const double scale_;
  std::vector<Floats> keys_, values_, dkeys_, dvalues_;
};

}  // namespace

void RunBackward(const Call& call, Stream, const Workspace& workspace) {
  if (workspace.data && workspace.bytes != call.shape().WorkspaceBytes()) {
    throw std::runtime_error("the lowering and the handler disagree on the workspace");
  }
  for (const Call& launch : call.Launches()) {
    if (!launch.shape().Fits()) throw std::runtime_error("a launch does not fit the queue");
    for (int64_t row = 0; row < launch.rows; ++row) {
      for (int64_t head = 0; head < launch.kv_heads; ++head) Head(launch, row, head).Run();
    }
  }
  Record("backward", call);
}

extern "C" const char* describe_hopper_calls() { return calls.c_str(); }
extern "C" void forget_hopper_calls() { calls.clear(); }

}  // namespace jax_fattn::hopper
