// The portable kernels for rows whose keys fit one tile. docs/internals/portable.md describes the
// design, and sm80/variant.cuh names a variant's macros.
#include "xla_ffi/kernels/sm80/short/backward.cuh"
#include "xla_ffi/kernels/sm80/short/forward.cuh"

namespace jax_fattn::portable {

// Blocks never wait for each other, and all warps of one meet at the same barriers. So no input can
// make it hang.
PORTABLE_KERNEL {
  if constexpr (kPass == kShortForward) RunShortForward(p);
  if constexpr (kPass == kShortBackward) ShortBackward(p).Run();
}

}  // namespace jax_fattn::portable
