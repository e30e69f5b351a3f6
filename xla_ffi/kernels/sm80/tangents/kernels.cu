// The kernels of forward mode and of second derivatives. docs/internals/tangents.md describes them.
#include "xla_ffi/kernels/sm80/tangents/pass.cuh"

namespace jax_fattn::portable {

#if USES_WGMMA
#define NAME_OF(pass) JOINED(hopper_, pass)
#else
#define NAME_OF(pass) JOINED(portable_, pass)
#endif

// Blocks never wait for each other, and all warps of one take the same steps.
extern "C" __global__ void __launch_bounds__(kThreads, kTiling.blocks)
    NAME_OF(PASS)(const __grid_constant__ TangentParams p) {
  TangentPass(p).Run();
}

}  // namespace jax_fattn::portable
