// The Hopper forward. docs/internals/hopper.md describes the design, and shared.cuh names a
// variant's macros.
#include "xla_ffi/kernels/attention/dead_queries.cuh"
#if HAS_FP8_VALUES
#include "xla_ffi/kernels/sm90/forward/fp8_consumer.cuh"
#elif HAS_INT8_LOGITS
#include "xla_ffi/kernels/sm90/forward/int8_consumer.cuh"
#else
#include "xla_ffi/kernels/sm90/forward/consumer.cuh"
#endif
#include "xla_ffi/kernels/sm90/forward/producer.cuh"
#include "xla_ffi/kernels/sm90/forward/scheduler.cuh"

namespace jax_fattn::hopper::forward {

// These add up to what the block was launched with. The helpers may spill: no product waits for
// that.
inline constexpr int kConsumerRegisters = kWarpgroups > 2 ? (kWarpgroups == 3 ? 160 : 112)
                                          : kValueSize > 128 || kHasFp8Values ? 240
                                                                              : 232;
inline constexpr int kProducerRegisters = kWarpgroups > 2 ? 32 : 504 - 2 * kConsumerRegisters;

// A block waits for none but its partner, which has the same steps. Inside one, every warpgroup
// takes a turn for each step that the producer lists. So no input can make it hang.
extern "C" __global__ void WITH_PARTNER __launch_bounds__(128 * (kWarpgroups + 1), 1)
    hopper_forward_main(const __grid_constant__ MainParams params) {
  static_assert(sizeof(Shared) <= kSharedBytes);
  if (kHasMask) GridDepWait(), GridDepLaunchDependents();
  if (kHasMask && params.p.lists.Fastest() != params.p.way) return;
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  constexpr int kConsumerWarps = 4 * kWarpgroups;
  if (threadIdx.x == 0) {
    shared.unit_pipeline.Init(kWarpgroups, kWarpgroups);
    shared.query_pipeline.Init(kWarpgroups, kConsumerWarps);
    shared.key_pipeline.Init(kWarpgroups, kConsumerWarps * (kHasBias && kHasKeptKeys ? 32 : 1));
    shared.value_pipeline.Init(1, kConsumerWarps);
#if HAS_MASK
    shared.list_pipeline.Init(32, kWarpgroups);
#endif
#if HAS_PARTNER
    shared.exchanges.Init(), shared.mailbox.Init();
#endif
  }
#if KEEPS_REMAINDERS || HAS_FP8_VALUES
  PutOnes(shared);
#endif
  FenceProxyAsync();
  __syncthreads(), MeetPartner();

  const int warp = Uniform(threadIdx.x / 32), helper = warp - kConsumerWarps;
  if (helper < 0) {
    if constexpr (kWarpgroups > 1) SetMaxNRegInc<kConsumerRegisters>();
    Consumer(params.p, shared, warp / 4).Run();
    MeetPartner();
  } else {
    if constexpr (kWarpgroups > 1) SetMaxNRegDec<kProducerRegisters>();
    if (helper == 0) {
      if (Lane() < kWarpgroups) Producer(params, shared).Run();
    } else if (helper == 1) {
      RunScheduler(params.p, shared);
    } else if (kHasMask ? params.p.sequences.lengths[kQuerySide].data != nullptr
                        : params.p.order != nullptr) {
      ClearDeadQueries(params.p, (helper - 2) * gridDim.x + blockIdx.x, 2 * gridDim.x);
    }
  }
}

}  // namespace jax_fattn::hopper::forward
