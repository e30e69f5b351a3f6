// The Hopper forward. docs/hopper.md describes the design, and shared.cuh names a variant's macros.
#include "xla_ffi/kernels/common/dead_queries.cuh"
#include "xla_ffi/kernels/sm90/forward/attender.cuh"
#include "xla_ffi/kernels/sm90/forward/loader.cuh"
#include "xla_ffi/kernels/sm90/forward/scheduler.cuh"

namespace jax_fattn::hopper::forward {

// These add up to what the block was launched with. The helpers may spill: no product waits for
// that.
inline constexpr int kAttendingRegisters = kWarpgroups > 2    ? (kWarpgroups == 3 ? 160 : 112)
                                           : kValueSize > 128 ? 240
                                                              : 232;
inline constexpr int kHelpingRegisters = kWarpgroups > 2 ? 32 : 504 - 2 * kAttendingRegisters;

// Blocks never wait for each other, and inside one every warpgroup takes a turn for each step that
// the loader lists. So no input can make it hang.
extern "C" __global__ void __launch_bounds__(128 * (kWarpgroups + 1), 1)
    hopper_forward_main(const __grid_constant__ MainParams params) {
  static_assert(sizeof(Shared) <= kSharedBytes);
  if (kHasMask) WaitForTheLastKernel();
  if (kHasMask && params.p.lists.Fastest() != params.p.way) return;
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  constexpr int kAttendingWarps = 4 * kWarpgroups;
  if (threadIdx.x == 0) {
    shared.unit_ring.Init(kWarpgroups, kWarpgroups);
    shared.query_ring.Init(kWarpgroups, kAttendingWarps);
    shared.key_ring.Init(kWarpgroups, kAttendingWarps * (kHasBias && kHasKeptKeys ? 32 : 1));
    shared.value_ring.Init(1, kAttendingWarps);
#if HAS_MASK
    shared.list_ring.Init(32, kWarpgroups);
#endif
  }
  PutOnes(shared);
  PublishToAsyncUnits();
  __syncthreads();

  const int warp = Uniform(threadIdx.x / 32), helper = warp - kAttendingWarps;
  if (helper < 0) {
    if constexpr (kWarpgroups > 1) GrowRegisters<kAttendingRegisters>();
    Attender(params.p, shared, warp / 4).Run();
  } else {
    if constexpr (kWarpgroups > 1) ShrinkRegisters<kHelpingRegisters>();
    if (helper == 0) {
      if (Lane() < kWarpgroups) Loader(params, shared).Run();
    } else if (helper == 1) {
      Schedule(params.p, shared);
    } else if (kHasMask ? params.p.sequences.lengths[kQuerySide].data != nullptr
                        : params.p.order != nullptr) {
      ClearDeadQueries(params.p, params.p.max_logits, (helper - 2) * gridDim.x + blockIdx.x,
                       2 * gridDim.x);
    }
  }
}

}  // namespace jax_fattn::hopper::forward
