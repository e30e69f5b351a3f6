// Our own backward for sm90, on the current device. Failures throw std::runtime_error.
#ifndef XLA_FFI_HOPPER_BACKWARD_H_
#define XLA_FFI_HOPPER_BACKWARD_H_

#include <cstdint>
#include <vector>

#include "xla_ffi/hopper/call.h"
#include "xla_ffi/runtime/compiler.h"
#include "xla_ffi/runtime/workspace.h"

namespace jax_fattn::hopper {

inline constexpr int kArchitecture = 90;

inline Variant BackwardVariant(const Configuration& configuration) {
  return {"xla_ffi/kernels/sm90/backward/kernels.cu",
          "sm_90a",
          {configuration.type == Type::kF16 ? "ELEMENT=Float16" : "ELEMENT=BFloat16",
           "HEAD_SIZE=" + std::to_string(configuration.head_size),
           "HAS_MASK=" + std::to_string(configuration.has_mask)}};
}

inline std::vector<Variant> VariantsOf(const Configuration& configuration) {
  if (configuration.has_mask) return {BackwardVariant(configuration), JobsVariant()};
  return {BackwardVariant(configuration)};
}

// Between them, these take every path through the kernels' sources.
inline std::vector<Variant> CoveringVariants() {
  return {BackwardVariant({Type::kBF16, 64}),      BackwardVariant({Type::kBF16, 128}),
          BackwardVariant({Type::kF16, 64}),       BackwardVariant({Type::kF16, 128}),
          BackwardVariant({Type::kF16, 64, true}), BackwardVariant({Type::kBF16, 128, true})};
}

// Writes all of the gradients, with zeros for tokens that take no part. The call must be supported.
void RunBackward(const Call& call, Stream stream, const Workspace& workspace);

int64_t CallsRun();  // In this process.

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_HOPPER_BACKWARD_H_
