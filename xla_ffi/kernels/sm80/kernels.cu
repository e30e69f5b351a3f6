// The portable kernels. docs/internals/portable.md describes the design, and variant.cuh names a
// variant's macros.
#include "xla_ffi/kernels/sm80/bias_gradient.cuh"
#include "xla_ffi/kernels/sm80/forward.cuh"
#include "xla_ffi/kernels/sm80/key_gradients.cuh"
#include "xla_ffi/kernels/sm80/query_gradient.cuh"

namespace jax_fattn::portable {

// Blocks never wait for each other, and all warps of one take the same steps. So no input can make
// it hang.
PORTABLE_KERNEL {
  if constexpr (kPass == kForward) Forward(p).Run();
  if constexpr (kPass == kDQuery) QueryGradient(p).Run();
  if constexpr (SharesSlabs(kPass)) MakeKeyGradients(p);
  if constexpr (kPass == kDBias) BiasGradient(p).Run();
}

#define IS_backward 1
#define IS_PASS(pass) JOINED(IS_, pass)
#if IS_PASS(PASS)
extern "C" __global__ void __launch_bounds__(kPrepareThreads)
    portable_prepare(const __grid_constant__ Params p) {
  PrepareQueries(p);
}

extern "C" __global__ void __launch_bounds__(kFinishThreads)
    portable_finish(const __grid_constant__ Params p) {
  FinishQueries(p);
}
#endif

#if IS_SPLIT
extern "C" __global__ void __launch_bounds__(kMergeThreads)
    portable_merge(const __grid_constant__ Params p) {
  if constexpr (kPass == kForward) MergeSplits(p);
}
#endif

}  // namespace jax_fattn::portable
