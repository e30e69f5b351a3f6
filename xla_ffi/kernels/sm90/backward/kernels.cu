// The three kernels of the Hopper backward. docs/hopper.md describes the design.
// A variant defines ELEMENT, the type of the inputs, HEAD_SIZE and HAS_MASK.
#include "xla_ffi/kernels/sm90/backward/dead_keys.cuh"
#include "xla_ffi/kernels/sm90/backward/key_gradients.cuh"
#include "xla_ffi/kernels/sm90/backward/loader.cuh"
#include "xla_ffi/kernels/sm90/backward/passes.cuh"
#include "xla_ffi/kernels/sm90/backward/query_gradients.cuh"
#include "xla_ffi/kernels/sm90/backward/schedule.cuh"

namespace jax_fattn::hopper {
namespace {

// The passes go from the last row to the first, and so start with what the kernel before them left
// in L2.
INLINE int PassBlock() { return gridDim.x - 1 - blockIdx.x; }

// The queue is filled meanwhile: by the first blocks, or under a mask by the kernels before this.
template <typename T, int kHeadSize>
INLINE void Before(const Params& p) {
  constexpr int kWarps = kPassThreads / 32;
  const int sequences = p.rows * p.sequences.per_row, schedulers = CeilDiv(sequences, kWarps);
  // This kernel must not end before those, since the main one waits only for it.
  if (kHasMask && blockIdx.x == 0) WaitForTheLastKernel();
  if (kHasMask || blockIdx.x >= schedulers) return PrepareQueries<T, kHeadSize>(p, PassBlock());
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
    shared.selectors[kind][threadIdx.x / 8 % 8].terms[term] = Pack<BFloat16>(weight, 0);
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

KERNEL(kPassThreads, 4) hopper_backward_before(const __grid_constant__ Params p) {
  Before<ELEMENT, HEAD_SIZE>(p);
}

KERNEL(kMainThreads, 1) hopper_backward_main(const __grid_constant__ MainParams params) {
  Main<ELEMENT, HEAD_SIZE>(params);
}

KERNEL(kPassThreads, 4) hopper_backward_after(const __grid_constant__ Params p) {
  After<ELEMENT, HEAD_SIZE>(p);
}

}  // namespace jax_fattn::hopper
