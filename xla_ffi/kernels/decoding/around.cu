// The small kernels before and after a decoding kernel.
#include "xla_ffi/kernels/decoding/lists.cuh"
#include "xla_ffi/kernels/decoding/merge.cuh"
#include "xla_ffi/kernels/decoding/schedule.cuh"

namespace jax_fattn::decoding {

extern "C" __global__ void __launch_bounds__(kListThreads)
    decoding_lists(const __grid_constant__ Params p) {
  GridDepLaunchDependents();
  ListKeys(p, blockIdx.x);
}

extern "C" __global__ void __launch_bounds__(kScheduleThreads)
    decoding_schedule(const __grid_constant__ Params p) {
  GridDepLaunchDependents();
  if (p.bits.data) GridDepWait();
  MakeSchedule(p);
}

extern "C" __global__ void __launch_bounds__(kMergeThreads, kMergeBlocks)
    decoding_merge(const __grid_constant__ MergeParams params) {
  if (params.is_wide) return MergeSplits<Float32>(params.p);
  params.is_half ? MergeSplits<Float16>(params.p) : MergeSplits<BFloat16>(params.p);
}

}  // namespace jax_fattn::decoding
