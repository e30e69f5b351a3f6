// The tensor maps and the grid of Hopper's decoding kernel.
#include "xla_ffi/kernels/sm90/decode/params.h"
#include "xla_ffi/launch/decoding.h"
#include "xla_ffi/launch/tensor_maps.h"

namespace jax_fattn {

namespace hopper::decode {
namespace {

std::vector<Variant> Variants(const Problem& problem, int) {
  return {
      SmallKernels("sm_90a"),
      {"xla_ffi/kernels/sm90/decode/kernels.cu", "sm_90a", problem.config, {"hopper_decode_main"}}};
}

MainParams WithMaps(const Problem& problem, const Params& p) {
  const int64_t element_bytes = problem.config.BytesOf("STORED");
  const int64_t key_bytes = problem.stored_sizes[0] * element_bytes,
                value_bytes = problem.stored_sizes[1] * element_bytes;
  const bool cuts_pieces = problem.page_table.data && problem.page_size % kPieceKeys;
  // The TMA is the slower for a part of a panel.
  const bool fills_panels = (key_bytes | value_bytes) % (2 * kPanelWidth) == 0;
  if (cuts_pieces || p.bits.data || !fills_panels) return {{}, {}, p, false};
  const auto map_of = [&](const char* pool, int64_t bytes) {
    return ClippedMap(pool, problem.pages * problem.page_size, p.kv_heads, bytes / 2, kPieceKeys);
  };
  return {map_of(p.key, key_bytes), map_of(p.value, value_bytes), p, true};
}

void Launch(const Problem& problem, Stream stream, const Workspace& workspace) {
  Tiling tiling{};
  tiling.warpgroups = problem.config["WARPGROUPS"], tiling.keys = problem.config["KEY_TILE"];
  tiling.stored_stages = problem.config["STORED_STAGES"];
  const Grid grid{DeviceMultiprocessors() * tiling.blocks_per_multiprocessor(), tiling.keys,
                  tiling.item_vectors(problem.value_size), Start::kEarly};
  const std::vector<Variant> variants = Variants(problem, kHopper);
  const Module small(variants[0], stream), main(variants[1], stream);
  Run(problem, grid, small, workspace, [&](const Params& p) {
    const MainParams with_maps = WithMaps(problem, p);
    main.Launch("hopper_decode_main", p.workers, tiling.threads(), tiling.shared_bytes(),
                &with_maps, grid.start);
  });
  NoteLaunch("hopper_decode", problem);
}

}  // namespace
}  // namespace hopper::decode

const Family kHopperDecode{true, hopper::decode::Variants, hopper::decode::Launch};

}  // namespace jax_fattn
