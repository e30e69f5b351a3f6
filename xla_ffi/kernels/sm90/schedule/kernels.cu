// The kernels that list the work of a masked or packed call, in either direction.
#include "xla_ffi/kernels/sm90/ptx.cuh"
#include "xla_ffi/kernels/sm90/schedule/order.cuh"
#include "xla_ffi/kernels/sm90/schedule/spans.cuh"
#include "xla_ffi/kernels/sm90/schedule/survey.cuh"

namespace jax_fattn::hopper {

extern "C" __global__ void __launch_bounds__(kSurveyThreads)
    hopper_jobs_survey(const __grid_constant__ JobParams p) {
  GridDepLaunchDependents();
  int index = blockIdx.x * (kSurveyThreads / 32) + threadIdx.x / 32;
  for (int way = 0; way < p.lists.count; index -= p.lists.ways[way++].Count()) {
    if (index < p.lists.ways[way].Count()) return Survey(p.mask, p.lists.ways[way], index);
  }
}

extern "C" __global__ void __launch_bounds__(kOrderThreads)
    hopper_jobs_order(const __grid_constant__ JobParams p) {
  __shared__ JobSorter::Shared shared;
  GridDepLaunchDependents(), GridDepWait();
  JobSorter(p.lists.ways[blockIdx.x], p.workers, p.mask.cell_shift, shared).Run();
}

extern "C" __global__ void __launch_bounds__(kSpanThreads, 1)
    hopper_ids_spans(const __grid_constant__ SpanParams p) {
  RowCutter(p, blockIdx.x).Run();
}

}  // namespace jax_fattn::hopper
