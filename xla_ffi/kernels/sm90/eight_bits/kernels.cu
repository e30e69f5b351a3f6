// The kernels that make the 8-bit operands of a Hopper forward. docs/internals/eight-bits.md
// describes them.
#include "xla_ffi/kernels/common/order.cuh"
#include "xla_ffi/kernels/sm90/eight_bits/values.cuh"
#if HAS_INT8_LOGITS
#include "xla_ffi/kernels/sm90/eight_bits/centres.cuh"
#include "xla_ffi/kernels/sm90/eight_bits/integers.cuh"
#endif

namespace jax_fattn::hopper::eight_bits {

// It needs nothing of the centres, so it runs beside their few blocks.
extern "C" __global__ void __launch_bounds__(VALUE_SIZE)
    hopper_eight_bits_values(const __grid_constant__ Params p) {
  ValueBlock(p).Run();
  if (blockIdx.x == 0) GridDepWait();
}

#if HAS_INT8_LOGITS

extern "C" __global__ void __launch_bounds__(kChunkKeys)
    hopper_eight_bits_documents(const __grid_constant__ Params p) {
  const int chunks = p.CentreChunks();
  Row(p, blockIdx.x / chunks).Enter(blockIdx.x % chunks * kChunkKeys + threadIdx.x);
}

extern "C" __global__ void __launch_bounds__(kCentreThreads)
    hopper_eight_bits_centres(const __grid_constant__ Params p) {
  GridDepLaunchDependents();
  FindCentres(p);
}

extern "C" __global__ void __launch_bounds__(kIntegerThreads, HEAD_SIZE > 128 ? 1 : 2)
    hopper_eight_bits_integers(const __grid_constant__ Params p) {
  const uint32_t of_keys = p.rows * p.kv_heads * p.KeyBlocks();
  blockIdx.x < of_keys ? QuantizeKeys(p, KeyBlock(p, blockIdx.x))
                       : QuantizeQueries(p, blockIdx.x - of_keys);
}

#endif

}  // namespace jax_fattn::hopper::eight_bits
