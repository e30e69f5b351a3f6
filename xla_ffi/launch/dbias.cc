// The tensor maps and the grid of Hopper's kernel for a shared bias's gradient.
#include <algorithm>

#include "xla_ffi/kernels/sm90/dbias/params.h"
#include "xla_ffi/launch/families.h"
#include "xla_ffi/launch/tensor_maps.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn {

namespace hopper::dbias {
namespace {

std::vector<Variant> Variants(const Problem& problem, int) {
  return {
      {"xla_ffi/kernels/sm90/dbias/kernels.cu", "sm_90a", problem.config, {"hopper_dbias_main"}}};
}

void Launch(const Problem& problem, Stream stream, const Workspace&) {
  const VectorMaps maps{problem, uint32_t(problem.config["QUERY_TILE"]),
                        uint32_t(problem.config["KEY_TILE"])};
  const portable::Params p = PortableParams(problem, portable::kDBias, maps.queries, maps.keys);
  const MainParams main{maps.query(),
                        maps.key(),
                        maps.dout(),
                        maps.value(),
                        BiasMap(p.score.bias),
                        p,
                        PortableBlocks(p, portable::kDBias)};
  ZeroSpareCopies(problem, stream);
  Module(Variants(problem, kHopper)[0], stream)
      .Launch("hopper_dbias_main", std::min(main.items, DeviceMultiprocessors()),
              ThreadsOf(maps.queries, maps.keys), kSharedBytes, &main);
  NoteLaunch("hopper_dbias", problem);
}

}  // namespace
}  // namespace hopper::dbias

const Family kHopperDBias{true, hopper::dbias::Variants, hopper::dbias::Launch};

}  // namespace jax_fattn
