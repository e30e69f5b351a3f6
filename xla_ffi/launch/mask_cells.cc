// The grid of the kernel that looks at a mask_mod's cells.
#include "xla_ffi/launch/families.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn {

namespace mask_cells {
namespace {

std::vector<Variant> Variants(const Problem& problem, int device) {
  return {{"xla_ffi/kernels/mask_cells/kernels.cu",
           PortableArchitecture(problem.config, device),
           problem.config,
           {"portable_mask_cells"}}};
}

void Launch(const Problem& problem, Stream stream, const Workspace&) {
  constexpr int64_t kEnoughWarps = 1 << 15;
  Params p = problem.mask_cells;
  p.mod = problem.mask.mod;
  p.cells_of_a_warp = Clamp(p.cells / kEnoughWarps, 1, 32);
  const int64_t blocks = CeilDiv<int64_t>(p.cells, p.cells_of_a_warp * kThreads / 32);
  RequireCountable(blocks);
  Module(Variants(problem, DeviceArchitecture())[0], stream)
      .Launch("portable_mask_cells", blocks, kThreads, 0, &p);
  NoteLaunch("portable_mask_cells", problem);
}

}  // namespace
}  // namespace mask_cells

const Family kMaskCells{false, mask_cells::Variants, mask_cells::Launch};

}  // namespace jax_fattn
