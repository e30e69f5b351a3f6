// Decodes a call that is only described, so that tests need neither a GPU nor XLA's compiler.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "xla_ffi/cudnn/problem.h"

namespace jax_fattn {

struct DescribedCall {
  using Buffer = std::pair<std::string, std::vector<int64_t>>;  // NumPy's dtype name, and a shape.
  using Attribute = std::variant<bool, int64_t, double, std::string, std::vector<int64_t>>;

  std::string target;                     // Such as "forward_v1".
  std::vector<Buffer> operands, results;  // They come without a workspace.
  std::map<std::string, Attribute> attributes;
};

// Each problem that running the call would plan, once.
std::vector<cudnn::Problem> ProblemsOf(DescribedCall described);

}  // namespace jax_fattn
