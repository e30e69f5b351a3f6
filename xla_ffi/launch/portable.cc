#include "xla_ffi/launch/portable.h"

#include <atomic>

#include "xla_ffi/kernels/sm90/dbias/params.h"
#include "xla_ffi/launch/tensor_maps.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn::portable {
namespace {

std::atomic<int64_t> calls_run[kDBias + 1] = {};

void LaunchOnHopper(const Call& call, const Module& module) {
  using namespace hopper::dbias;
  const Configuration& c = call.configuration;
  const Params& p = call.params;
  const auto of_queries = [&](const char* data, int64_t size) {
    return hopper::Vectors{data, p.rows, p.q_len, p.heads.value, size}.ClippedMap(c.tiling.held());
  };
  const auto of_keys = [&](const char* data, int64_t size) {
    return hopper::Vectors{data, p.rows, p.kv_len, p.kv_heads, size}.ClippedMap(c.tiling.tile);
  };
  const MainParams main{of_queries(p.query, c.head_size),
                        of_keys(p.key, c.head_size),
                        of_queries(p.dout, c.value_size),
                        of_keys(p.value, c.value_size),
                        hopper::BiasMap(p.terms.bias),
                        p,
                        int(call.Blocks())};
  module.Launch(c.KernelName(), std::min(main.items, DeviceMultiprocessors()), ThreadsOf(c.tiling),
                kSharedBytes, &main);
}

}  // namespace

void Run(const Call& call, Stream stream) {
  const Configuration& c = call.configuration;
  const Matrices<char>& dbias = call.params.dbias;
  // Of a shard's copies of one matrix, only the first is written.
  if (c.pass == kDBias && dbias.count > call.params.sharing.matrices) {
    ZeroBytes(const_cast<char*>(dbias.data), int64_t{dbias.count} * dbias.lines * dbias.width,
              stream);
  }
  const Module module(VariantOf(c, DeviceArchitecture()), stream);
  if (c.is_for_hopper) {
    LaunchOnHopper(call, module);
  } else {
    module.Launch(c.KernelName(), call.Blocks(), 32 * c.tiling.warps, call.SharedBytes(),
                  &call.params);
  }
  ++calls_run[c.pass];
}

int64_t CallsRun(Pass pass) { return calls_run[pass]; }

}  // namespace jax_fattn::portable
