// Stands in for the portable kernels: naive loops over the call that they would get.
#include <cmath>
#include <cstring>

#include "tests/native/host_hopper.h"
#include "xla_ffi/launch/portable.h"

namespace jax_fattn::portable {
namespace {

// One query, and the keys that it sees.
class Query {
  struct Pair {
    int64_t key;
    float logit, slope, kept;  // The slope is the cap's.
    int distance;
  };

 public:
  // `head` is counted over all rows.
  Query(const Call& call, int64_t head, int64_t token)
      : c_(call.configuration),
        p_(call.params),
        head_(head),
        row_(head / p_.heads.value),
        token_(token),
        vector_((row_ * p_.q_len + token) * p_.heads.value + head % p_.heads.value),
        scalar_(head * p_.q_len + token),
        traced_scale_(hopper::TracedScale(p_.terms.scales, row_)),
        query_(Get(p_.query, vector_, c_.head_size)) {
    const Sequences& all = p_.sequences;
    const int64_t index = all.IndexAt(row_, token, kQuerySide);
    const Extent queries = all.Get(row_, index, kQuerySide), keys = all.Get(row_, index, kKeySide);
    if (token < queries.start || token >= queries.start + queries.length) return;
    const Extent seen = hopper::InBand(all, row_, token - queries.start, queries, keys);
    const hopper::QueryTerms terms(c_.terms, p_.terms, head, token, queries, keys);
    const int32_t* ids = p_.ids.data + row_ * p_.ids.stride;
    for (int64_t j = seen.start; j < seen.start + seen.length; ++j) {
      const bool ids_agree = !p_.ids.data || ids[j] == ids[p_.kv_len + token];
      if (!hopper::IsUnmasked(p_.mask, kQuerySide, head, token, j, ids_agree)) continue;
      const float dot = traced_scale_ * Dot(query_, Key(j)),
                  capped = std::tanh(dot * p_.inner_scale);
      const float logit = (c_.has_cap ? p_.soft_cap * capped : p_.scale * dot) + terms.Addend(j);
      if (logit != -INFINITY)
        pairs_.push_back({j, logit, 1 - capped * capped, terms.Kept(j), terms.Distance(j)});
      is_shown_ |= !(terms.Bias(j) < kMaskingBias);
    }
  }

  void Attend() const {
    std::vector<Floats> values(pairs_.size());
    std::vector<hopper::Attended::Key> keys;
    float peak = -INFINITY;
    for (const Pair& pair : pairs_) {
      peak = std::max(peak, pair.logit);
      if (is_shown_)
        keys.push_back({pair.logit, pair.kept, &(values[keys.size()] = Value(pair.key))});
    }
    hopper::Attended(keys, c_.value_size, p_.sinks ? p_.sinks[head_] : -INFINITY)
        .StoreIn(p_, c_.type, vector_, scalar_);
    if (p_.max_logits) p_.max_logits[scalar_] = peak;
  }

  void MakeDQuery() const {
    const float lse = pairs_.empty() ? -INFINITY : p_.lse[scalar_];
    QueryScalars& own = p_.scalars[scalar_];
    own = hopper::ScalarsOf(p_, c_.type, vector_, scalar_, lse, DOut());
    Floats dquery(c_.head_size);
    ForEachKey([&](const Pair& pair, float, float dlogit) {
      AddScaled(dquery, dlogit * pair.slope, Key(pair.key));
      own.dslope -= dlogit * pair.distance;
    });
    Put(p_.dquery, vector_, dquery, lse == -INFINITY ? 0 : p_.scale * traced_scale_);
  }

  void AddToKeys(std::vector<Floats>& dkeys, std::vector<Floats>& dvalues) const {
    const Floats dout = DOut();
    ForEachKey([&](const Pair& pair, float prob, float dlogit) {
      AddScaled(dkeys[pair.key], p_.scale * traced_scale_ * dlogit * pair.slope, query_);
      AddScaled(dvalues[pair.key], prob * pair.kept, dout);
    });
  }

  void AddToBias(float* line) const {
    ForEachKey([&](const Pair& pair, float, float dlogit) { line[pair.key] += dlogit; });
  }

 private:
  template <typename Visit>
  void ForEachKey(const Visit& visit) const {
    const Floats dout = DOut();
    for (const Pair& pair : pairs_) {
      const QueryScalars own = p_.scalars[scalar_];
      const float prob = hopper::Probability(pair.logit, own);
      if (prob != 0) visit(pair, prob, prob * (Dot(dout, Value(pair.key)) * pair.kept - own.delta));
    }
  }

  Floats Get(const char* data, int64_t vector, int64_t size) const {
    return LoadVector(data, vector * size, size, c_.type);
  }
  void Put(char* data, int64_t vector, const Floats& x, float factor) const {
    for (size_t d = 0; d < x.size(); ++d)
      Store(data, vector * x.size() + d, c_.type, factor == 0 ? 0 : factor * x[d]);
  }
  int64_t KeyAt(int64_t j) const {
    return (row_ * p_.kv_len + j) * p_.kv_heads + head_ % p_.heads.value / p_.group.value;
  }
  Floats Key(int64_t j) const { return Get(p_.key, KeyAt(j), c_.head_size); }
  Floats Value(int64_t j) const { return Get(p_.value, KeyAt(j), c_.value_size); }
  Floats DOut() const { return Get(p_.dout, vector_, c_.value_size); }

  const Configuration& c_;
  const Params& p_;
  const int64_t head_, row_, token_, vector_, scalar_;
  const float traced_scale_;
  const Floats query_;
  bool is_shown_ = false;
  std::vector<Pair> pairs_;
};

// Each split takes some of the queries.
void MakeDKeys(const Call& call, int64_t row, int64_t kv_head, int64_t split) {
  const Configuration& c = call.configuration;
  const Params& p = call.params;
  std::vector<Floats> dkeys(p.kv_len, Floats(c.head_size)), dvalues(p.kv_len, Floats(c.value_size));
  const int64_t group = p.group.value, first_head = (row * p.kv_heads + kv_head) * group;
  for (int64_t i = split; i < p.q_len * group; i += p.splits.value)
    Query(call, first_head + i % group, i / group).AddToKeys(dkeys, dvalues);
  for (int64_t j = 0; j < p.kv_len; ++j) {
    const int64_t vector = ((row * p.splits.value + split) * p.kv_len + j) * p.kv_heads + kv_head;
    for (int64_t d = 0; d < c.head_size; ++d)
      Store(p.dkey, vector * c.head_size + d, c.type, dkeys[j][d]);
    for (int64_t d = 0; d < c.value_size; ++d)
      Store(p.dvalue, vector * c.value_size + d, c.type, dvalues[j][d]);
  }
}

void MakeDBias(const Call& call, int matrix) {
  const Configuration& c = call.configuration;
  const Params& p = call.params;
  const Type type = p.is_dbias_wide ? Type::kF32 : c.terms.bias;
  const int64_t width = p.dbias.width / ByteWidth(type);
  const int64_t lines = c.terms.bias_has_lines ? p.q_len : c.tiling.warps;
  if (p.dbias.lines != lines * p.splits.value)
    throw std::runtime_error("dbias has the wrong lines");
  Floats sums(p.dbias.lines * width);
  for (int member = 0; member < p.sharing.members; ++member) {
    for (int64_t i = 0; i < p.q_len; ++i) {
      const int64_t line = member % p.splits.value * lines + i % lines;
      Query(call, p.sharing.HeadOf(matrix, member), i).AddToBias(&sums[line * width]);
    }
  }
  char* to = const_cast<char*>(p.dbias.Line(p.dbias.IndexOf(p.sharing.HeadOf(matrix, 0)), 0));
  for (size_t i = 0; i < sums.size(); ++i) Store(to, i, type, sums[i]);
}

}  // namespace

void Run(const Call& call, Stream) {
  const Configuration& c = call.configuration;
  const Params& p = call.params;
  if (c.pass == kDBias) {
    std::memset(const_cast<char*>(p.dbias.data), 0, p.dbias.count * p.dbias.lines * p.dbias.width);
    for (int matrix = 0; matrix < p.sharing.matrices; ++matrix) MakeDBias(call, matrix);
  } else if (c.pass == kDKeys) {
    const int64_t splits = p.splits.value;
    for (int64_t i = 0; i < p.rows * p.kv_heads * splits; ++i)
      MakeDKeys(call, i / splits / p.kv_heads, i / splits % p.kv_heads, i % splits);
  } else {
    for (int64_t i = 0; i < int64_t{p.rows} * p.heads.value * p.q_len; ++i) {
      const Query query(call, i / p.q_len, i % p.q_len);
      c.pass == kForward ? query.Attend() : query.MakeDQuery();
    }
    const struct {
      int64_t rows, kv_heads, group;
      Sequences sequences;
    } shape{p.rows, p.kv_heads, p.group.value, p.sequences};
    hopper::Record(c.pass == kForward ? "forward" : "backward", c, shape,
                   hopper::Describe(p.ids, p.mask, c.terms) + " portable");
  }
}

}  // namespace jax_fattn::portable
