// The small kernels before and after the serving kernel.
#include "xla_ffi/kernels/sm90/serving/merge.cuh"
#include "xla_ffi/kernels/sm90/serving/plan.cuh"

namespace jax_fattn::hopper::serving {

extern "C" __global__ void __launch_bounds__(kPlanThreads)
    hopper_serving_plan(const __grid_constant__ Params p) {
  LetTheNextKernelStart();
  MakePlan(p);
}

extern "C" __global__ void __launch_bounds__(kMergeThreads, kMergeBlocks)
    hopper_serving_merge(const __grid_constant__ MergeParams params) {
  params.is_half ? MergeParts<Float16>(params.p) : MergeParts<BFloat16>(params.p);
}

}  // namespace jax_fattn::hopper::serving
