// The decoding kernel. docs/internals/hopper.md describes the design, and shared.cuh names a
// variant's macros.
#include "xla_ffi/kernels/attention/dead_queries.cuh"
#include "xla_ffi/kernels/sm90/decode/consumer.cuh"
#include "xla_ffi/kernels/sm90/decode/producer.cuh"
#include "xla_ffi/kernels/sm90/decode/scheduler.cuh"

namespace jax_fattn::hopper::decode {

inline constexpr int kThreads = kTiling.threads(), kBlocks = kTiling.blocks_per_multiprocessor();
inline constexpr int kConsumerWarps = 4 * kWarpgroups;

// These add up to what the block was launched with.
inline constexpr int kAllRegisters = 65536 / kBlocks / kThreads / 8 * 8 * (kThreads / 128);
inline constexpr int kProducerRegisters = 40;
inline constexpr int kConsumerRegisters =
    (kAllRegisters - (1 + kWidens) * kProducerRegisters) / kWarpgroups / 8 * 8;

INLINE void SetUp(Shared& shared) {
  constexpr int kProducing = 32 * kProducerWarps, kFilling = kWidens ? kWideningWarps : kProducing;
  if (threadIdx.x == 0) {
    shared.item_pipeline.Init(1, kConsumerWarps + kWideningWarps + kProducerWarps);
    shared.token_pipeline.Init(32, kProducing);
    shared.query_pipeline.Init(kProducing, 128);
    shared.key_pipeline.Init(kFilling, kSharesPool ? kConsumerWarps : 4 * kItemUnits);
    shared.value_pipeline.Init(kFilling, kConsumerWarps);
    if (kSharers > 1) shared.p_pipeline.Init(128, 128);
    if (kWidens) shared.stored_pipeline.Init(kProducing, 32 * kWideningWarps);
  }
  __syncthreads();
}

// Blocks never wait for each other, and inside one every role counts the tiles of the same items.
// So no input can make it hang.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    hopper_decode_main(const __grid_constant__ MainParams params) {
  const Params& p = params.p;
  static_assert(sizeof(Shared) <= kTiling.shared_bytes());
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  SetUp(shared);

  const int warp = Uniform(threadIdx.x / 32), helper = warp - kConsumerWarps - kWideningWarps;
  if (warp < kConsumerWarps) {
    SetMaxNRegInc<kConsumerRegisters>();
    kSharers > 1 && warp >= 4 ? Follow(p, shared) : Consumer(p, shared, warp / 4).Run();
#if STORED_STAGES
  } else if (helper < 0) {
    SetMaxNRegDec<kProducerRegisters>();
    Widener(shared).Run();
#endif
  } else {
    SetMaxNRegDec<kProducerRegisters>();
    if (helper < kProducerWarps) {
      Producer(params, shared).Run();
    } else if (helper == kProducerWarps) {
      RunScheduler(p, shared);
    } else if (p.sequences.spans.data || p.sequences.lengths[kQuerySide].data) {
      ClearDeadQueries(p, blockIdx.x, gridDim.x);
    }
  }
}

}  // namespace jax_fattn::hopper::decode
