// Stands in for the Hopper backward's kernels: naive loops over the call that they would get.
#include <vector>

#include "tests/native/host_floats.h"
#include "tests/native/host_hopper.h"
#include "xla_ffi/hopper/backward.h"

namespace jax_fattn::hopper {
namespace {

// One key/value head of one row.
class Head {
 public:
  Head(const Call& call, int64_t row, int64_t kv_head)
      : call_(call), shape_(call.shape()), row_(row), kv_head_(kv_head) {}

  void Run() {
    for (int64_t j = 0; j < shape_.kv_len; ++j) {
      keys_.push_back(Get(call_.key, KeyAt(j))), values_.push_back(Get(call_.value, KeyAt(j)));
    }
    const Floats zeros(shape_.head_size);
    dkeys_ = dvalues_ = std::vector<Floats>(shape_.kv_len, zeros);
    for (int64_t head = kv_head_ * call_.group; head < (kv_head_ + 1) * call_.group; ++head) {
      for (int64_t i = 0; i < shape_.q_len; ++i) Put(call_.dquery, QueryAt(head, i), zeros, 1);
      for (int64_t index = 0; index < call_.sequences.per_row; ++index) {
        const Extent queries = call_.sequences.Get(row_, index, kQuerySide);
        const Extent keys = call_.sequences.Get(row_, index, kKeySide);
        for (int64_t i = 0; i < queries.length; ++i) AddQuery(head, i, queries, keys);
      }
    }
    for (int64_t j = 0; j < shape_.kv_len; ++j) {
      Put(call_.dkey, KeyAt(j), dkeys_[j], call_.scale),
          Put(call_.dvalue, KeyAt(j), dvalues_[j], 1);
    }
  }

 private:
  int64_t Heads() const { return call_.kv_heads * call_.group; }
  int64_t QueryAt(int64_t head, int64_t i) const {
    return (row_ * shape_.q_len + i) * Heads() + head;
  }
  int64_t KeyAt(int64_t j) const { return (row_ * shape_.kv_len + j) * call_.kv_heads + kv_head_; }

  Floats Get(const void* data, int64_t vector) const {
    Floats x(shape_.head_size);
    for (size_t d = 0; d < x.size(); ++d) {
      x[d] = Load(data, vector * x.size() + d, call_.configuration.type);
    }
    return x;
  }

  void Put(void* data, int64_t vector, const Floats& x, float factor) const {
    for (size_t d = 0; d < x.size(); ++d) {
      Store(data, vector * x.size() + d, call_.configuration.type, factor * x[d]);
    }
  }

  void AddQuery(int64_t head, int64_t position, const Extent& queries, const Extent& keys) {
    const int64_t i = queries.start + position, at = QueryAt(head, i);
    const int64_t scalar = (row_ * Heads() + head) * shape_.q_len + i;
    const float residual = call_.residual[call_.has_residual_by_token ? at : scalar];
    const Floats query = Get(call_.query, at), dout = Get(call_.dout, at);
    const float delta =
        Dot(dout, Get(call_.out, at)) - (call_.dresidual ? call_.dresidual[scalar] : 0);
    const Extent seen = InBand(call_.sequences, row_, position, queries, keys);
    const int32_t* ids = call_.ids.data + row_ * call_.ids.stride;
    Floats dquery(query.size());
    for (int64_t j = seen.start; j < seen.start + seen.length; ++j) {
      const bool ids_agree = !call_.ids.data || ids[j] == ids[shape_.kv_len + i];
      if (!IsUnmasked(call_.mask, kKeySide, row_ * Heads() + head, i, j, ids_agree)) continue;
      const float prob = std::exp(call_.scale * Dot(query, keys_[j]) - residual);
      const float dlogit = prob * (Dot(dout, values_[j]) - delta);
      AddScaled(dvalues_[j], prob, dout);
      AddScaled(dkeys_[j], dlogit, query);
      AddScaled(dquery, dlogit, keys_[j]);
    }
    Put(call_.dquery, at, dquery, call_.scale);
  }

  const Call& call_;
  const Shape shape_;
  const int64_t row_, kv_head_;
  std::vector<Floats> keys_, values_, dkeys_, dvalues_;
};

}  // namespace

void RunBackward(const Call& call, Stream, const Workspace& workspace) {
  if (workspace.data && workspace.bytes != call.shape().WorkspaceBytes()) {
    throw std::runtime_error("the lowering and the handler disagree on the workspace");
  }
  for (const Call& part : call.Launches()) {
    if (!part.shape().Fits()) throw std::runtime_error("a launch does not fit the queue");
    for (int64_t row = 0; row < part.rows; ++row) {
      for (int64_t head = 0; head < part.kv_heads; ++head) Head(part, row, head).Run();
    }
  }
  Record("backward", call);
}

extern "C" const char* describe_hopper_calls() { return calls.c_str(); }
extern "C" void forget_hopper_calls() { calls.clear(); }

}  // namespace jax_fattn::hopper
