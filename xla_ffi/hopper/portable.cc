#include "xla_ffi/hopper/portable.h"

#include <atomic>

#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn::portable {
namespace {

std::atomic<int64_t> calls_run[kDBias + 1] = {};

}  // namespace

void Run(const Call& call, Stream stream) {
  const Configuration& c = call.configuration;
  const Matrices<char>& dbias = call.params.dbias;
  // Of a shard's copies of one matrix, only the first is written.
  if (c.pass == kDBias && dbias.count > call.params.sharing.matrices) {
    ZeroBytes(const_cast<char*>(dbias.data), int64_t{dbias.count} * dbias.lines * dbias.width,
              stream);
  }
  Module(VariantOf(c, DeviceArchitecture()), stream)
      .Launch(c.KernelName(), call.Blocks(), 32 * c.tiling.warps, c.SharedBytes(), &call.params);
  ++calls_run[c.pass];
}

int64_t CallsRun(Pass pass) { return calls_run[pass]; }

}  // namespace jax_fattn::portable
