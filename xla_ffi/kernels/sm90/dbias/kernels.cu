// The gradient of a shared bias on Hopper. docs/biases.md describes the design, and shared.cuh
// names a variant's macros.
#include "xla_ffi/kernels/sm90/dbias/loader.cuh"
#include "xla_ffi/kernels/sm90/dbias/summer.cuh"

namespace jax_fattn::hopper::dbias {

// Blocks never wait for each other, and inside one all warpgroups take every step that the loader
// announces. So no input can make it hang.
extern "C" __global__ void __launch_bounds__(ThreadsOf(kTiling), 1)
    hopper_dbias_main(const __grid_constant__ MainParams params) {
  static_assert(sizeof(Shared) <= kSharedBytes && kWarpgroups >= 3);
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  constexpr int kSummingWarps = 4 * kWarpgroups;
  if (threadIdx.x == 0) {
    shared.panel_ring.Init(1, kSummingWarps);
    shared.step_ring.Init(33, kSummingWarps);
    shared.bias_ring.Init(1, kSummingWarps);
  }
  PublishToAsyncUnits();
  __syncthreads();

  const int warp = Uniform(threadIdx.x / 32);
  if (warp < kSummingWarps) {
    GrowRegisters<kWarpgroups == 4 ? 112 : 160>();
    Summer summer(params.p, shared, warp / 4);
    for (int i = blockIdx.x; i < params.items; i += gridDim.x) summer.Sum(Item::At(params.p, i));
  } else {
    ShrinkRegisters<32>();
    if (warp > kSummingWarps) return;
    Loader loader(params, shared);
    for (int i = blockIdx.x; i < params.items; i += gridDim.x) loader.Load(Item::At(params.p, i));
    WaitForCopies();
  }
}

}  // namespace jax_fattn::hopper::dbias
