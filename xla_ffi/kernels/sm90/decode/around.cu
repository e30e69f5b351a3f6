// The small kernels before and after the decode kernel.
#include "xla_ffi/kernels/sm90/decode/lists.cuh"
#include "xla_ffi/kernels/sm90/decode/merge.cuh"
#include "xla_ffi/kernels/sm90/decode/schedule.cuh"

namespace jax_fattn::hopper::decode {

extern "C" __global__ void __launch_bounds__(kListThreads)
    hopper_decode_lists(const __grid_constant__ Params p) {
  GridDepLaunchDependents();
  ListKeys(p, blockIdx.x);
}

extern "C" __global__ void __launch_bounds__(kScheduleThreads)
    hopper_decode_schedule(const __grid_constant__ Params p) {
  GridDepLaunchDependents();
  if (p.bits.data) GridDepWait();
  MakeSchedule(p);
}

extern "C" __global__ void __launch_bounds__(kMergeThreads, kMergeBlocks)
    hopper_decode_merge(const __grid_constant__ MergeParams params) {
  if (params.is_wide) return MergeSplits<Float32>(params.p);
  params.is_half ? MergeSplits<Float16>(params.p) : MergeSplits<BFloat16>(params.p);
}

}  // namespace jax_fattn::hopper::decode
