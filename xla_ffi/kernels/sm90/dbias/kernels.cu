// The gradient of a shared bias on Hopper. docs/internals/hopper.md describes the design, and
// shared.cuh names a variant's macros.
#include "xla_ffi/kernels/sm90/dbias/consumer.cuh"
#include "xla_ffi/kernels/sm90/dbias/producer.cuh"

namespace jax_fattn::hopper::dbias {

// Blocks never wait for each other, and inside one all warpgroups take every step that the producer
// announces. So no input can make it hang.
extern "C" __global__ void __launch_bounds__(ThreadsOf(kQueryTile, kKeyTile), 1)
    hopper_dbias_main(const __grid_constant__ MainParams params) {
  static_assert(sizeof(Shared) <= kSharedBytes && kWarpgroups >= 3);
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  constexpr int kConsumerWarps = 4 * kWarpgroups;
  if (threadIdx.x == 0) {
    shared.panel_pipeline.Init(1, kConsumerWarps);
    shared.step_pipeline.Init(32 + 1, kConsumerWarps);  // Each lane arrives, and the header.
    shared.bias_pipeline.Init(1, kConsumerWarps);
  }
  FenceProxyAsync();
  __syncthreads();

  const int warp = Uniform(threadIdx.x / 32);
  if (warp < kConsumerWarps) {
    SetMaxNRegInc<kWarpgroups == 4 ? 112 : 160>();
    Consumer summer(params.p, shared, warp / 4);
    for (int i = blockIdx.x; i < params.items; i += gridDim.x) summer.Sum(Item::At(params.p, i));
  } else {
    SetMaxNRegDec<32>();
    if (warp > kConsumerWarps) return;
    Producer producer(params, shared);
    for (int i = blockIdx.x; i < params.items; i += gridDim.x) producer.Load(Item::At(params.p, i));
    CpAsyncWaitAll();
  }
}

}  // namespace jax_fattn::hopper::dbias
