// Stands in for cuDNN: naive attention from a Problem and its pointers. Like cuDNN, it leaves
// empty rows and ragged padding unwritten, and its dropout mask depends on a position within the
// launch.
#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "tests/native/host_floats.h"
#include "xla_ffi/cudnn/graph.h"

namespace jax_fattn::cudnn {
namespace {

// One key/value head of one sequence.
class Head {
 public:
  Head(const Problem& problem, const Pointers& pointers, int64_t b, int64_t kv_head, Floats& dbias)
      : p_(problem), pointers_(pointers), b_(b), kv_head_(kv_head), dbias_(dbias) {
    q_len_ = p_.has_lengths ? Read<int32_t>(kQLengths, b) : p_.q_len;
    kv_len_ = p_.has_lengths ? Read<int32_t>(kKVLengths, b) : p_.kv_len;
    for (int64_t j = 0; j < kv_len_; ++j) {
      keys_.push_back(Get(kKey, KeyAt(p_.key, kKeyOffsets, j), p_.qk_dim));
      values_.push_back(Get(kValue, KeyAt(p_.value, kValueOffsets, j), p_.v_dim));
    }
  }

  void Run() {
    if (!p_.is_ragged() && !p_.is_paged() && q_len_ > 0) ZeroPadding();
    std::vector<Floats> dkeys(kv_len_, Floats(p_.qk_dim)), dvalues(kv_len_, Floats(p_.v_dim));
    const int64_t group = p_.q_heads / p_.kv_heads;
    for (int64_t h = kv_head_ * group; h < (kv_head_ + 1) * group; ++h) {
      for (int64_t i = 0; i < q_len_; ++i) {
        p_.is_backward ? Backward(h, i, dkeys, dvalues) : Forward(h, i);
      }
    }
    for (int64_t j = 0; p_.is_backward && j < kv_len_; ++j) {
      Put(kDKey, KeyAt(p_.key, kKeyOffsets, j), dkeys[j]);
      Put(kDValue, KeyAt(p_.value, kValueOffsets, j), dvalues[j]);
    }
  }

 private:
  void ZeroPadding() const {
    const int64_t group = p_.q_heads / p_.kv_heads;
    for (int64_t h = kv_head_ * group; h < (kv_head_ + 1) * group; ++h) {
      for (int64_t i = q_len_; i < p_.q_len; ++i) {
        p_.is_backward ? Put(kDQuery, At(p_.query, kQueryOffsets, h, i), Floats(p_.qk_dim))
                       : Put(kOut, At(p_.out, kOutOffsets, h, i), Floats(p_.v_dim));
      }
    }
    for (int64_t j = kv_len_; p_.is_backward && j < p_.kv_len; ++j) {
      Put(kDKey, KeyAt(p_.key, kKeyOffsets, j), Floats(p_.qk_dim));
      Put(kDValue, KeyAt(p_.value, kValueOffsets, j), Floats(p_.v_dim));
    }
  }

  template <typename T>
  T& Read(int64_t port, int64_t index) const {
    return static_cast<T*>(pointers_[port])[index];
  }

  int64_t At(const Strides& strides, Port offsets, int64_t head, int64_t token) const {
    const int64_t start = p_.is_ragged() ? Read<int64_t>(offsets, b_) : b_ * strides.batch;
    return start + head * strides.head + token * strides.token;
  }

  int64_t KeyAt(const Strides& strides, Port offsets, int64_t token) const {
    if (!p_.is_paged()) return At(strides, offsets, kv_head_, token);
    const int64_t page =
        Read<int32_t>(kKeyPageTable, b_ * p_.page_table_stride + token / p_.page_size);
    if (page < 0 || page >= p_.pages) throw std::runtime_error("a page is outside the pool");
    return page * strides.batch + kv_head_ * strides.head + token % p_.page_size * strides.token;
  }

  int64_t LogitAt(const Strides& strides, int64_t h, int64_t i, int64_t j) const {
    return b_ * strides.batch + h * strides.head + i * strides.token + j;
  }

  Floats Get(Port port, int64_t at, int64_t size) const {
    Floats x(size);
    for (int64_t d = 0; d < size; ++d) x[d] = Load(pointers_[port], at + d, p_.type);
    return x;
  }

  void Put(Port port, int64_t at, const Floats& x) const {
    for (size_t d = 0; d < x.size(); ++d) Store(pointers_[port], at + d, p_.type, x[d]);
  }

  // The masked logit, and in `slope` its derivative by the dot product.
  float Logit(const Floats& query, int64_t h, int64_t i, int64_t j, float& slope) const {
    const int64_t diagonal = i + (p_.bottom_right ? kv_len_ - q_len_ : 0);
    slope = p_.scale;
    if ((p_.left >= 0 && j < diagonal - p_.left) || (p_.right >= 0 && j > diagonal + p_.right)) {
      return -INFINITY;
    }
    const int64_t ids = b_ * p_.ids_stride;
    if (p_.ids_stride && Read<int32_t>(kQueryIds, ids + i) != Read<int32_t>(kKeyIds, ids + j)) {
      return -INFINITY;
    }
    float x = p_.scale * Dot(query, keys_[j]);
    if (p_.soft_cap > 0) {
      const float squashed = std::tanh(x / p_.soft_cap);
      if (!p_.has_dbias) slope *= 1 - squashed * squashed;
      x = p_.soft_cap * squashed;
    }
    for (int a = 0; a < kMaxAddends && p_.addends[a].type != Type::kNone; ++a) {
      x +=
          Load(pointers_[kAddend + a], LogitAt(p_.addends[a].strides, h, i, j), p_.addends[a].type);
    }
    return x;
  }

  float Keep(int64_t h, int64_t i, int64_t j) const {
    if (p_.dropout_rate == 0) return 1;
    uint64_t x = Read<uint64_t>(kSeed, 0) + ((b_ * p_.q_heads + h) * p_.q_len + i) * p_.kv_len + j;
    for (int round = 0; round < 3; ++round) x = (x ^ x >> 31) * 0x9e3779b97f4a7c15;
    return (x >> 40) < p_.dropout_rate * (1 << 24) ? 0 : 1 / (1 - p_.dropout_rate);
  }

  void Forward(int64_t h, int64_t i) const {
    const Floats query = Get(kQuery, At(p_.query, kQueryOffsets, h, i), p_.qk_dim);
    Floats logits(kv_len_), out(p_.v_dim);
    float peak = -INFINITY, total = 0, slope;
    for (int64_t j = 0; j < kv_len_; ++j)
      peak = std::max(peak, logits[j] = Logit(query, h, i, j, slope));
    if (peak > -INFINITY) {
      for (float& logit : logits) total += logit = std::exp(logit - peak);
      for (int64_t j = 0; j < kv_len_; ++j)
        AddScaled(out, logits[j] / total * Keep(h, i, j), values_[j]);
    }
    Put(kOut, At(p_.out, kOutOffsets, h, i), out);
    if (p_.has_stats)
      Read<float>(kStats, At(p_.stats, kStatsOffsets, h, i)) = peak + std::log(total);
  }

  void Backward(int64_t h, int64_t i, std::vector<Floats>& dkeys,
                std::vector<Floats>& dvalues) const {
    const int64_t query_at = At(p_.query, kQueryOffsets, h, i),
                  out_at = At(p_.out, kOutOffsets, h, i);
    const Floats query = Get(kQuery, query_at, p_.qk_dim), dout = Get(kDOut, out_at, p_.v_dim);
    const float delta = Dot(dout, Get(kOut, out_at, p_.v_dim));
    const float lse = Read<float>(kStats, At(p_.stats, kStatsOffsets, h, i));
    Floats dquery(p_.qk_dim);
    for (int64_t j = 0; j < kv_len_; ++j) {
      float slope;
      const float prob = std::exp(Logit(query, h, i, j, slope) - lse), keep = Keep(h, i, j);
      if (prob == 0) continue;
      const float dlogit = prob * (keep * Dot(dout, values_[j]) - delta);
      if (p_.has_dbias) dbias_[LogitAt(DBiasStrides(p_), h, i, j)] += dlogit;
      AddScaled(dvalues[j], prob * keep, dout);
      AddScaled(dkeys[j], dlogit * slope, query);
      AddScaled(dquery, dlogit * slope, keys_[j]);
    }
    Put(kDQuery, query_at, dquery);
  }

  const Problem& p_;
  const Pointers& pointers_;
  const int64_t b_, kv_head_;
  Floats& dbias_;
  int64_t q_len_, kv_len_;
  std::vector<Floats> keys_, values_;
};

}  // namespace

struct Plan::Compiled {};

Plan::Plan(const Problem& problem, CudnnHandle) : problem_(problem) {
  if (IsFp8(problem.type) || problem.batch > 65535) throw std::runtime_error("no engine");
}

Plan::~Plan() = default;

void Plan::Execute(CudnnHandle, const Pointers& pointers, void*) const {
  const Problem& p = problem_;
  Floats dbias(p.has_dbias ? DBiasPlanes(p) * p.q_len * p.kv_len : 0);
  for (int64_t b = 0; b < p.batch; ++b) {
    for (int64_t head = 0; head < p.kv_heads; ++head) Head(p, pointers, b, head, dbias).Run();
  }
  for (size_t i = 0; i < dbias.size(); ++i) Store(pointers[kDBias], i, p.type, dbias[i]);
}

}  // namespace jax_fattn::cudnn
