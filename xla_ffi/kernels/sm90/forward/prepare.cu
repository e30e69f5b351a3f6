// The small kernels around the forward. One fills its queue where only the device knows the
// lengths, and one merges what a mask's split jobs have left.
#include "xla_ffi/kernels/sm90/forward/merge.cuh"
#include "xla_ffi/kernels/sm90/forward/order.cuh"
#include "xla_ffi/kernels/sm90/ptx.cuh"

namespace jax_fattn::hopper::forward {

extern "C" __global__ void __launch_bounds__(kPrepareThreads)
    hopper_forward_order(const __grid_constant__ Params p) {
  OrderSequences(p);
}

extern "C" __global__ void __launch_bounds__(kMergeThreads)
    hopper_forward_merge(const __grid_constant__ MergeParams params) {
  GridDepWait();
  if (params.type == Type::kF16) MergeSplits<Float16>(params.p, blockIdx.x);
  if (params.type == Type::kBF16) MergeSplits<BFloat16>(params.p, blockIdx.x);
  if (params.type == Type::kE4M3) MergeSplits<E4M3>(params.p, blockIdx.x);
  if (params.type == Type::kE5M2) MergeSplits<E5M2>(params.p, blockIdx.x);
}

}  // namespace jax_fattn::hopper::forward
