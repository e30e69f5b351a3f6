// The last guard against what cuDNN gets wrong without an error. Lowering avoids all of this for a
// GPU that it knows, but a stored program was lowered for none, and perhaps before a fault was
// known. Each entry has the name of a rule in jax_fattn/_engines/cudnn/limits.py.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "xla_ffi/cudnn/problem.h"

namespace jax_fattn::cudnn {

// Throws std::runtime_error. `version` is 91900 for 9.19.0.
inline void RefuseKnownFaults(const Problem& p, int architecture, int64_t version) {
  const bool sm90 = architecture / 10 == 9, sm100 = architecture / 10 == 10;
  const bool sm110 = architecture / 10 == 11, sm120 = architecture / 10 == 12;
  const auto between = [&](int64_t since, int64_t fixed) {
    return since <= version && version < fixed;
  };
  const auto has_addend_of = [&](Type type) {
    return std::any_of(p.addends.begin(), p.addends.end(),
                       [&](const Addend& x) { return x.type == type; });
  };
  const bool backward = p.is_backward, one_query = p.q_len == 1;
  const bool is_alone = one_query && p.batch == 1 && p.q_heads == 1;
  const bool has_other_band = (p.left != kUnbounded || p.right != kUnbounded) && p.right != 0;
  const int64_t widest = std::max(p.qk_dim, p.v_dim), narrowest = std::min(p.qk_dim, p.v_dim);
  const bool is_odd_pair = 64 < narrowest && narrowest < widest && 128 < widest && widest <= 256 &&
                           !(p.qk_dim == 192 && p.v_dim == 128);
  const int64_t row_elements = std::max(p.q_len * std::max(p.query.token, p.out.token),
                                        p.kv_len * std::max(p.key.token, p.value.token));

  const std::pair<const char*, bool> faults[] = {
      {"old cuDNN", version < 91200},
      {"bad cuDNN", version == 91400},
      {"sm120 cuDNN", sm120 && version < 91801},
      {"FP8 options", IsFp8(p.type) && one_query},
      {"FP8 split keys", IsFp8(p.type) && sm100 && between(92400, 92600)},
      {"float32 bias", has_addend_of(Type::kF32) && sm100 && version >= 92800},
      {"dropout cuDNN", p.dropout_rate > 0 && version < 91400},
      {"reproducible sm120", p.deterministic && sm120},
      {"segment ids", backward && p.ids_stride && !sm90},
      {"ragged GPU", p.is_ragged() && !sm90 && !sm100},
      {"ragged cuDNN", p.is_ragged() && version < 91800},
      {"Hopper head pairs", backward && is_odd_pair && sm90 && version < 91900},
      {"Blackwell head size 256 masks",
       backward && sm100 && p.v_dim == 256 && (p.addends[0].type != Type::kNone || has_other_band)},
      // Every export works around these, unless the size that they depend on was symbolic.
      {"one query planner crash", is_alone && between(92600, 92700)},
      {"one query backward planner crash", is_alone && backward && version >= 92700},
      {"Blackwell one query planner crash",
       one_query && backward && (sm100 || sm110) && version < 91301},
      {"Blackwell decoding",
       one_query && (sm100 || sm110) && between(91900, 92501) && version != 92401},
      {"one ragged query", one_query && p.is_ragged()},
      {"one paged query",
       one_query && p.is_paged() && p.q_heads > 16 * p.kv_heads && sm100 && version >= 92801},
      {"ragged offsets", backward && p.is_ragged() && row_elements >= int64_t{1} << 31},
  };
  for (const auto& [name, applies] : faults) {
    if (!applies) continue;
    throw std::runtime_error(
        std::string("this GPU and cuDNN have the known fault \"") + name +
        "\", and the program was not lowered for them. Call the function itself here, use another "
        "cuDNN, or export it with implementation=\"xla\"");
  }
}

}  // namespace jax_fattn::cudnn
