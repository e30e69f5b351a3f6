// Moves results from scratch memory to their places. The tests also run it on the host, as a grid
// of one thread.
#if __CUDA_ARCH__ >= 900
#include "xla_ffi/kernels/sm90/ptx.cuh"
#endif

#include "xla_ffi/kernels/copy_back/params.h"

namespace jax_fattn {

extern "C" __global__ void copy_back(const __grid_constant__ CopyBack p) {
  struct alignas(16) Vector {
    char bytes[16];
  };
#if __CUDA_ARCH__ >= 900
  GridDepWait();
#endif
  const int64_t first = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int c = 0; c < p.count; ++c) {
    const auto [to, from, bytes] = p.copies[c];
    const bool is_aligned = reinterpret_cast<uint64_t>(to) % sizeof(Vector) == 0;  // Scratch is.
    const int64_t vectors = is_aligned ? bytes / sizeof(Vector) : 0;
    for (int64_t i = first; i < vectors; i += step)
      reinterpret_cast<Vector*>(to)[i] = reinterpret_cast<const Vector*>(from)[i];
    for (int64_t i = vectors * sizeof(Vector) + first; i < bytes; i += step) to[i] = from[i];
  }
}

}  // namespace jax_fattn
