// What the host and Hopper's own kernel for dbias agree on, beside what its portable twin gets.
#ifndef XLA_FFI_KERNELS_SM90_DBIAS_PARAMS_H_
#define XLA_FFI_KERNELS_SM90_DBIAS_PARAMS_H_

#include "xla_ffi/kernels/common/tensor_map.h"
#include "xla_ffi/kernels/sm80/params.h"

namespace jax_fattn::hopper::dbias {

inline constexpr int kWarpgroups = 2, kThreads = 128 * (kWarpgroups + 1);
inline constexpr int kQueryTile = kWarpgroups * kStripTokens;
inline constexpr int kSharedBytes = 227 << 10;

struct MainParams {
  TensorMap query, key, dout, value, bias;
  portable::Params p;
  int32_t items;  // Each is what a block of the portable kernel does.
};

}  // namespace jax_fattn::hopper::dbias

#endif  // XLA_FFI_KERNELS_SM90_DBIAS_PARAMS_H_
