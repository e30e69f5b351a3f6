// The grid of the portable decoding kernel.
#include "xla_ffi/kernels/sm80/decode/params.h"
#include "xla_ffi/launch/decoding.h"

namespace jax_fattn {

namespace portable::decode {
namespace {

Tiling TilingOf(const Config& config) {
  return {config["WARPS"], config["SHARERS"], config["KEY_TILE"], config["STAGES"],
          config["BLOCKS"]};
}

std::vector<Variant> Variants(const Problem& problem, int device) {
  const std::string architecture = PortableArchitecture(problem.config, device);
  return {SmallKernels(architecture),
          {"xla_ffi/kernels/sm80/decode/kernels.cu",
           architecture,
           problem.config,
           {"portable_decode"}}};
}

void Launch(const Problem& problem, Stream stream, const Workspace& workspace) {
  const Tiling tiling = TilingOf(problem.config);
  const Grid grid{int(problem.multiprocessors) * tiling.blocks, tiling.keys, 16 * tiling.warps,
                  Start::kInTurn};
  const std::vector<Variant> variants = Variants(problem, DeviceArchitecture());
  const Module small(variants[0], stream), main(variants[1], stream);
  Run(problem, grid, small, workspace, [&](const decoding::Params& p) {
    main.Launch("portable_decode", p.workers, tiling.threads(),
                PortableDecodeSharedBytes(problem.config), &p);
  });
  NoteLaunch("portable_decode", problem);
}

}  // namespace
}  // namespace portable::decode

const Family kPortableDecode{false, portable::decode::Variants, portable::decode::Launch};

int PortableDecodeSharedBytes(const Config& config) {
  return portable::decode::Memory(portable::decode::TilingOf(config), config["HEAD_SIZE"],
                                  config["VALUE_SIZE"], config.BytesOf("STORED"),
                                  config["SHARES_POOL"])
      .all;
}

}  // namespace jax_fattn
