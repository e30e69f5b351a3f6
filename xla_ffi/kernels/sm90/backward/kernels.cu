// The three kernels of the Hopper backward. docs/internals/hopper.md describes the design, and
// variant.cuh names a variant's macros.
#include "xla_ffi/kernels/sm90/backward/dead_keys.cuh"
#include "xla_ffi/kernels/sm90/backward/key_gradients.cuh"
#include "xla_ffi/kernels/sm90/backward/passes.cuh"
#include "xla_ffi/kernels/sm90/backward/producer.cuh"
#include "xla_ffi/kernels/sm90/backward/tickets.cuh"

namespace jax_fattn::hopper::backward {
namespace {

constexpr int kKeyWarps = 8, kQueryWarps = kDivision == kKeysOnly ? 0 : 4;

// The passes go from the last row to the first, and so start with what the kernel before them left
// in L2.
INLINE int PassBlock() { return gridDim.x - 1 - blockIdx.x; }

INLINE void SetUp(Shared& shared) {
  if (threadIdx.x == 0) {
    constexpr int kAdding = kQueryWarps ? kQueryWarps : kKeyWarps;
    shared.key_pipeline.Init(1, kKeyWarps + kQueryWarps + kIsOrdered);
    shared.query_pipeline.Init(1, kKeyWarps + kIsOrdered);
    shared.ds_pipeline.Init(kKeyTile / 16, kAdding);
    if (kHasBias) shared.bias_pipeline.Init(1, kKeyTile / 16);
    if (kIsOrdered) shared.ticket_pipeline.Init(1, 1), shared.added_pipeline.Init(kAdding, 1);
#if HAS_PARTNER
    shared.dout_pipeline.Init(1, kKeyWarps), shared.exchanges.Init(), shared.mailbox.Init();
#endif
  }
  if (const int kind = threadIdx.x / 64, term = threadIdx.x % 8; kind <= kNoOffset) {
    const bool is_chosen = kind != kNoOffset && term / kTermsPerOffset == kind;
    const float weight = is_chosen ? 0.5f / kSlices.count() : 0;
    shared.selectors[kind][threadIdx.x / 8 % 8].terms[term] = Pack<BFloat16>(weight, 0);
  }
  FenceProxyAsync();
}

INLINE void Help(const MainParams& params, Shared& shared, int helper) {
  if (helper == 0) return Producer(params, shared).Run();
  if (kIsOrdered)
    helper == 1 ? AwaitTickets(params.p, shared) : PassTickets(params.p, shared, helper == 3);
  if (params.p.has_dead_keys)
    ZeroDeadKeys(params.p, (helper - 1) * gridDim.x + blockIdx.x, 3 * gridDim.x);
}

}  // namespace

#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)

// The queue is filled meanwhile: by the first blocks, or under a mask by the kernels before this.
KERNEL(kPassThreads, 4) hopper_backward_before(const __grid_constant__ Params p) {
  // This kernel must not end before those, since the main one waits only for it.
  if (kHasMask && !kOwnsRows && blockIdx.x == 0) GridDepWait();
  if (kOwnsRows && blockIdx.x == 0 && threadIdx.x == 0) *p.queue = {0, p.rows * p.kv_heads};
  if (PassBlock() < p.pass_blocks) return PrepareQueries(p, PassBlock());
  const int sequence = blockIdx.x * (kPassThreads / 32) + threadIdx.x / 32;
  if (!kHasMask && !kOwnsRows && sequence < p.rows * p.sequences.per_row)
    ScheduleSequence<kKeyTile, kIsOrdered>(p, sequence);
}

// Inside a block, every role counts the steps that the producer announces. Blocks wait for each
// other only as partners, and as tickets.cuh describes. So no input can make it hang.
KERNEL(kSizes.main_threads(), 1)
WITH_PARTNER hopper_backward_main(const __grid_constant__ MainParams params) {
  static_assert(sizeof(Shared) <= kMainSharedBytes);
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const Params& p = params.p;
  SetUp(shared);
  const Findings found = Findings::OfCall(p);
  // The findings are not in a register: what the helpers' few cannot keep, ptxas spills in every
  // role.
  if (threadIdx.x == 0) shared.findings = found.Bits();
  if (kIsHalf<Element> && blockIdx.x == 0 && threadIdx.x == 0) *p.headroom = found.Headroom();
  __syncthreads(), MeetPartner();

  const int warp = Uniform(threadIdx.x / 32);
  if (warp < kKeyWarps) {
    SetMaxNRegInc<kKeyRegisters>();
    if constexpr (kDivision != kAllApart) {
      KeyGradients<true, true>(p, shared, warp / 4).Run();
    } else if (warp < 4) {
      KeyGradients<false, true>(p, shared, 0).Run();
    } else {
      KeyGradients<true, false>(p, shared, 0).Run();
    }
    MeetPartner();
  } else if (warp < kKeyWarps + kQueryWarps) {
    SetMaxNRegDec<kQueryWarps ? kQueryRegisters : kProducerRegisters>();
    constexpr int kLast = kSlices.count() - 1;
    Slice() == 0 ? QueryGradients<0>(p, shared).Run() : QueryGradients<kLast>(p, shared).Run();
  } else {
    SetMaxNRegDec<kProducerRegisters>();
    Help(params, shared, warp - kKeyWarps - kQueryWarps);
  }
}

KERNEL(kPassThreads, 4) hopper_backward_after(const __grid_constant__ Params p) {
  if (kOwnsRows) return;
  if (blockIdx.x >= p.most_slots) return FinishQueries(p, PassBlock());
  if (blockIdx.x < p.queue->slots) SumSlots(p, blockIdx.x);
}

}  // namespace jax_fattn::hopper::backward
