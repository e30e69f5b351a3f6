// Stands in for the kernels of tangents. It makes whichever results the problem has room for.
#pragma once

#include "tests/native/host_query.h"

namespace jax_fattn {

class QueryTangents {
 public:
  QueryTangents(const Problem& p, int64_t head, int64_t token)
      : p_(p), t_(p.tangents), query_(p, kQuerySide, head, token) {}

  void OfOutput() const {
    const int64_t at = query_.scalar;
    Floats tout(p_.value_size);
    float tlse = 0;
    if (p_.lse[at] != -INFINITY) {
      tlse = t_.weighted_sinks ? t_.weighted_sinks[at] : 0;
      for (const auto& pair : query_.pairs) {
        const float prob = std::exp(pair.logit - p_.lse[at] - p_.remainders.lse[at]);
        if (prob == 0) continue;
        tlse += prob * OfLogit(pair);
        AddScaled(tout, prob * pair.kept * OfLogit(pair), query_.Value(pair));
        AddScaled(tout, prob * pair.kept, Given(t_.value, pair.vector, p_.value_size));
      }
      AddScaled(tout, -tlse * p_.remainders.factor[at], WideOutput(p_, query_.vector));
    }
    if (t_.centres && !std::isfinite(t_.centres[at])) throw std::runtime_error("a wrong centre");
    Put(t_.out, query_.vector, tout), t_.lse[at] = tlse;
    PutRemainders(p_, t_.out, t_.out_remainder, query_.vector, tout);
  }

  void OfGradients(std::vector<Floats>& dkeys, std::vector<Floats>& dvalues) const {
    const QueryScalars own = p_.scalars[query_.scalar], moved = t_.scalars[query_.scalar];
    const Floats dout = query_.DOut(), tdout = Given(t_.dout, query_.vector, p_.value_size);
    Floats dquery(p_.head_size);
    for (const auto& pair : query_.pairs) {
      const float prob = std::exp(pair.logit - own.lse) * std::exp2(own.log2_remainder);
      if (prob == 0) continue;
      const Floats value = query_.Value(pair);
      const float U = OfLogit(pair) - moved.lse, chained = prob * pair.derivative * query_.scale();
      const float tdp = Dot(tdout, value) + Dot(dout, Given(t_.value, pair.vector, p_.value_size));
      const float ds = chained * (Dot(dout, value) * pair.kept - own.delta);
      const float tds =
          ds * (U + pair.bend * OfDot(pair)) + chained * (tdp * pair.kept - moved.delta);
      AddScaled(dquery, tds, query_.Key(pair));
      AddScaled(dquery, ds, Given(t_.key, pair.vector, p_.head_size));
      AddScaled(dkeys[pair.vector], tds, query_.query()),
          AddScaled(dkeys[pair.vector], ds, tquery_);
      AddScaled(dvalues[pair.vector], prob * pair.kept * U, dout);
      AddScaled(dvalues[pair.vector], prob * pair.kept, tdout);
    }
    Put(p_.dquery, query_.vector, dquery);
  }

  void Put(char* to, int64_t vector, const Floats& x) const {
    for (size_t d = 0; to && d < x.size(); ++d) Store(to, vector * x.size() + d, p_.type, x[d]);
  }

 private:
  Floats Given(const char* all, int64_t vector, int64_t size) const {
    return all ? LoadVector(all, vector * size, size, p_.type) : Floats(size);
  }
  float OfDot(const Query::Pair& pair) const {
    return query_.scale() * (Dot(tquery_, query_.Key(pair)) +
                             Dot(query_.query(), Given(t_.key, pair.vector, p_.head_size)));
  }
  float OfLogit(const Query::Pair& pair) const {
    return OfDot(pair) * pair.derivative * pair.mod_derivative + query_.TangentOfAddends(pair);
  }

  const Problem& p_;
  const portable::Tangents& t_;
  const Query query_;
  const Floats tquery_ = Given(t_.query, query_.vector, p_.head_size);
};

inline void MakeTangents(const Problem& p) {
  const portable::Tangents& t = p.tangents;
  const std::pair<const char*, const void*> flags[] = {
      {"MOVES_QUERY", t.query},  {"MOVES_KEY", t.key},        {"MOVES_VALUE", t.value},
      {"MOVES_DOUT", t.dout},    {"MOVES_BIAS", t.bias.data}, {"MOVES_SLOPES", t.slopes},
      {"HAS_CENTRES", t.centres}};
  for (const auto& [name, given] : flags) {
    if (p.config[name] != bool(given))
      throw std::runtime_error(std::string("the config is wrong about ") + name);
  }
  std::vector<Floats> dkeys(p.rows * p.kv_len * p.kv_heads, Floats(p.head_size));
  std::vector<Floats> dvalues(dkeys.size(), Floats(p.value_size));
  for (int64_t i = 0; i < p.rows * p.heads() * p.q_len; ++i) {
    const QueryTangents query(p, i / p.q_len, i % p.q_len);
    t.out ? query.OfOutput() : query.OfGradients(dkeys, dvalues);
  }
  const QueryTangents any(p, 0, 0);
  for (size_t i = 0; i < dkeys.size(); ++i)
    any.Put(p.dkey, i, dkeys[i]), any.Put(p.dvalue, i, dvalues[i]);
}

}  // namespace jax_fattn
