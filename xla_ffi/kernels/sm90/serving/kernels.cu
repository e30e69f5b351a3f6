// The serving kernel. docs/hopper.md describes the design, and shared.cuh names a variant's macros.
#include "xla_ffi/kernels/common/dead_queries.cuh"
#include "xla_ffi/kernels/sm90/serving/attender.cuh"
#include "xla_ffi/kernels/sm90/serving/loader.cuh"
#include "xla_ffi/kernels/sm90/serving/scheduler.cuh"

namespace jax_fattn::hopper::serving {

inline constexpr int kThreads = kTiling.threads(), kBlocks = kTiling.blocks_per_multiprocessor();
inline constexpr int kAttendingWarps = 4 * kWarpgroups;

// These add up to what the block was launched with.
inline constexpr int kAllRegisters = 65536 / kBlocks / kThreads / 8 * 8 * (kThreads / 128);
inline constexpr int kHelpingRegisters = 40;
inline constexpr int kAttendingRegisters =
    (kAllRegisters - (1 + kWidens) * kHelpingRegisters) / kWarpgroups / 8 * 8;

INLINE void SetUp(Shared& shared) {
  constexpr int kLoading = 32 * kLoadingWarps, kFilling = kWidens ? kWideningWarps : kLoading;
  if (threadIdx.x == 0) {
    shared.item_ring.Init(1, kAttendingWarps + kWideningWarps + kLoadingWarps);
    shared.token_ring.Init(32, kLoading);
    shared.query_ring.Init(kLoading, 128);
    shared.key_ring.Init(kFilling, kSharesPool ? kAttendingWarps : 4 * kItemUnits);
    shared.value_ring.Init(kFilling, kAttendingWarps);
    if (kSharers > 1) shared.weight_ring.Init(128, 128);
    if (kWidens) shared.stored_ring.Init(kLoading, 32 * kWideningWarps);
  }
  __syncthreads();
}

// Blocks never wait for each other, and inside one every role counts the tiles of the same items.
// So no input can make it hang.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    hopper_serving_main(const __grid_constant__ Params p) {
  static_assert(sizeof(Shared) <= kTiling.shared_bytes());
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  SetUp(shared);

  const int warp = Uniform(threadIdx.x / 32), helper = warp - kAttendingWarps - kWideningWarps;
  if (warp < kAttendingWarps) {
    GrowRegisters<kAttendingRegisters>();
    kSharers > 1 && warp >= 4 ? Follow(p, shared) : Attender(p, shared, warp / 4).Run();
#if STORED_SLOTS
  } else if (helper < 0) {
    ShrinkRegisters<kHelpingRegisters>();
    Widener(shared).Run();
#endif
  } else {
    ShrinkRegisters<kHelpingRegisters>();
    if (helper < kLoadingWarps) {
      Loader(p, shared).Run();
    } else if (helper == kLoadingWarps) {
      Schedule(p, shared);
    } else if (p.sequences.spans.data || p.sequences.lengths[kQuerySide].data) {
      ClearDeadQueries(p, /*max_logits=*/nullptr, blockIdx.x, gridDim.x);
    }
  }
}

}  // namespace jax_fattn::hopper::serving
