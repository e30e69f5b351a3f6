// The portable kernels. docs/internals/portable.md describes the design, and variant.cuh names a
// variant's macros.
#include "xla_ffi/kernels/sm80/bias_gradient.cuh"
#include "xla_ffi/kernels/sm80/forward.cuh"
#include "xla_ffi/kernels/sm80/key_gradients.cuh"
#include "xla_ffi/kernels/sm80/query_gradient.cuh"

namespace jax_fattn::portable {

#define JOINED(a, b) a##b
#define KERNEL_OF(pass) JOINED(portable_, pass)

// Blocks never wait for each other, and all warps of one take the same steps. So no input can make
// it hang.
extern "C" __global__ void __launch_bounds__(kThreads, kTiling.blocks)
    KERNEL_OF(PASS)(const __grid_constant__ Params p) {
  if constexpr (kPass == kForward) Forward(p).Run();
  if constexpr (kPass == kDQuery) QueryGradient(p).Run();
  if constexpr (kPass == kDKeys) KeyGradients(p).Run();
  if constexpr (kPass == kDBias) BiasGradient(p).Run();
}

}  // namespace jax_fattn::portable
