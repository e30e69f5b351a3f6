// The kernels that fill the forward's queue where only the device knows the lengths.
#include "xla_ffi/kernels/sm90/forward/order.cuh"
#include "xla_ffi/kernels/sm90/forward/spans.cuh"

namespace jax_fattn::hopper::forward {

extern "C" __global__ void __launch_bounds__(kPrepareThreads)
    hopper_forward_spans(const __grid_constant__ SpanParams p) {
  RowCutter(p, blockIdx.x).Run();
}

extern "C" __global__ void __launch_bounds__(kPrepareThreads)
    hopper_forward_order(const __grid_constant__ Params p) {
  OrderSequences(p);
}

}  // namespace jax_fattn::hopper::forward
