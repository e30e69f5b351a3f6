#include "xla_ffi/cudnn/problem.h"

#include <cstring>
#include <sstream>
#include <string_view>

namespace jax_fattn::cudnn {

bool Problem::operator==(const Problem& other) const {
  return std::memcmp(this, &other, sizeof(Problem)) == 0;
}

size_t ProblemHash::operator()(const Problem& problem) const {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(&problem), sizeof(Problem)});
}

Strides DBiasStrides(const Problem& p) {
  const Strides& bias = p.addends[0].strides;
  const int64_t plane = p.q_len * p.kv_len;
  return {bias.batch ? (bias.head ? p.q_heads : 1) * plane : 0, bias.head ? plane : 0, p.kv_len};
}

int64_t DBiasPlanes(const Problem& p) {
  const Strides& bias = p.addends[0].strides;
  return (bias.batch ? p.batch : 1) * (bias.head ? p.q_heads : 1);
}

std::string Describe(const Problem& p) {
  std::ostringstream text;
  text << (p.is_backward ? "backward " : "forward ") << Name(p.type) << " batch=" << p.batch
       << " heads=" << p.q_heads << "/" << p.kv_heads << " queries=" << p.q_len
       << " keys=" << p.kv_len << " head_size=" << p.qk_dim << "/" << p.v_dim;
  if (p.has_stats && !p.is_backward) text << " residual";
  if (p.left != kUnbounded) text << " left=" << p.left;
  if (p.right != kUnbounded) text << " right=" << p.right;
  if (p.bottom_right) text << " bottom_right";
  if (p.has_lengths) text << " lengths";
  if (p.is_ragged()) text << " ragged";
  if (p.is_paged()) text << " pages=" << p.pages << "x" << p.page_size;
  if (p.ids_stride) text << " segment_ids";
  if (p.soft_cap > 0) text << " soft_cap=" << p.soft_cap;
  if (p.dropout_rate > 0) text << " dropout=" << p.dropout_rate;
  for (const Addend& addend : p.addends) {
    if (addend.type == Type::kNone) continue;
    text << " bias=" << Name(addend.type) << "[" << (addend.strides.batch ? p.batch : 1) << ","
         << (addend.strides.head ? p.q_heads : 1) << "," << (addend.strides.token ? p.q_len : 1)
         << "," << p.kv_len << "]";
  }
  if (p.has_dbias) text << " dbias";
  if (p.deterministic) text << " reproducible";
  return text.str();
}

}  // namespace jax_fattn::cudnn
