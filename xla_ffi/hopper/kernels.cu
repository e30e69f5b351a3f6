// The three kernels of the Hopper backward. docs/hopper-backward.md describes the design.
#include <cmath>

#include "xla_ffi/hopper/dead_keys.cuh"
#include "xla_ffi/hopper/key_gradients.cuh"
#include "xla_ffi/hopper/loader.cuh"
#include "xla_ffi/hopper/passes.cuh"
#include "xla_ffi/hopper/query_gradients.cuh"
#include "xla_ffi/hopper/schedule.cuh"

namespace jax_fattn::hopper {
namespace {

// The passes go from the last row to the first, and so start with what the kernel before them left
// in L2.
INLINE int PassBlock() { return gridDim.x - 1 - blockIdx.x; }

// The first blocks fill the queue, which so costs no launch of its own.
template <typename T, int kHeadSize>
INLINE void Before(const Params& p) {
  constexpr int kWarps = kPassThreads / 32;
  const int sequences = p.rows * p.sequences.per_row, schedulers = CeilDiv(sequences, kWarps);
  if (blockIdx.x >= schedulers) return PrepareQueries<T, kHeadSize>(p, PassBlock());
  const int sequence = blockIdx.x * kWarps + threadIdx.x / 32;
  if (sequence < sequences) ScheduleSequence(p, sequence);
}

// Blocks never wait for each other, and inside one every role counts the steps that the loader
// announces. So no input can make it hang.
template <typename T, int kHeadSize>
INLINE void Main(const MainParams& params) {
  static_assert(sizeof(Shared<kHeadSize>) <= kMainSharedBytes);
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<kHeadSize>*>(memory);
  if (threadIdx.x == 0) {
    constexpr int kKeyWarps = 8, kQueryWarps = 4;
    shared.key_ring.Init(1, kKeyWarps + kQueryWarps);
    shared.query_ring.Init(1, kKeyWarps + kQueryWarps);
    shared.dlogits_ring.Init(kKeyWarps, kQueryWarps);
  }
  if (const int kind = threadIdx.x / 64, term = threadIdx.x % 8; kind < 2) {
    const float weight = term / kTermsPerOffset == kind ? 0.5f : 0;
    shared.selectors[kind][threadIdx.x / 8 % 8].terms[term] =
        __bfloat16_as_ushort(__float2bfloat16(weight));
  }
  PublishToAsyncUnits();
  __syncthreads();

  // The four warpgroups' registers add up to the 512 that a multiprocessor has for each lane.
  const int warp = Uniform(threadIdx.x / 32);
  if (warp < 8) {
    GrowRegisters<208>();
    KeyGradients<T, kHeadSize>(params.p, shared, warp / 4).Run();
  } else if (warp < 12) {
    ShrinkRegisters<64>();
    QueryGradients<T, kHeadSize>(params.p, shared).Run();
  } else {
    ShrinkRegisters<32>();
    if (warp == 12) {
      Loader<kHeadSize>(params, shared).Run();
    } else if (params.p.has_dead_keys) {
      ZeroDeadKeys<kHeadSize>(params.p, (warp - 13) * gridDim.x + blockIdx.x, 3 * gridDim.x);
    }
  }
}

template <typename T, int kHeadSize>
INLINE void After(const Params& p) {
  if (blockIdx.x >= p.most_partials) return FinishQueries<T, kHeadSize>(p, PassBlock());
  if (blockIdx.x < p.queue->partials) SumPartials<T, kHeadSize>(p, blockIdx.x);
}

}  // namespace

#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#define DEFINE_KERNELS(name, T, size)                                                              \
  KERNEL(kPassThreads, 4) hopper_before_##name##_##size(const __grid_constant__ Params p) {        \
    Before<T, size>(p);                                                                            \
  }                                                                                                \
  KERNEL(kMainThreads, 1) hopper_main_##name##_##size(const __grid_constant__ MainParams params) { \
    Main<T, size>(params);                                                                         \
  }                                                                                                \
  KERNEL(kPassThreads, 4) hopper_after_##name##_##size(const __grid_constant__ Params p) {         \
    After<T, size>(p);                                                                             \
  }

DEFINE_KERNELS(bfloat16, __nv_bfloat16, 64)
DEFINE_KERNELS(bfloat16, __nv_bfloat16, 128)
DEFINE_KERNELS(float16, __half, 64)
DEFINE_KERNELS(float16, __half, 128)

}  // namespace jax_fattn::hopper
