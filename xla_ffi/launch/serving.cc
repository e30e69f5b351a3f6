#include "xla_ffi/launch/serving.h"

#include <atomic>

#include "xla_ffi/launch/soft_cap.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn::hopper::decode {
namespace {

std::atomic<int64_t> calls_run = 0;

}  // namespace

void Run(const Call& call, Stream stream, const Workspace& workspace) {
  const Configuration& configuration = call.configuration;
  const Tiling& tiling = configuration.tiling;
  const int multiprocessors = DeviceMultiprocessors();
  Params p = call.params;
  p.per_row = Divisor::Of(p.sequences.per_row), p.by_group = Divisor::Of(p.group);
  p.key_tile = Divisor::Of(tiling.keys);
  p.item_vectors = Divisor::Of(tiling.item_vectors(p.value_size));
  p.workers = multiprocessors * tiling.blocks_per_multiprocessor();
  if (configuration.has_cap) p.scale = InnerScale(p.scale, p.soft_cap);
  p.most_slots = call.SlotsIn(workspace.bytes);
  LayOutWorkspace(workspace.data, call.sequences(), p.most_slots, p.value_size, p);

  const Module around(AroundVariant(), stream), main(MainVariant(configuration), stream);
  const int threads =
      std::min<int64_t>(CeilDiv<int64_t>(2 * call.sequences(), 32) * 32, kScheduleThreads);
  around.Launch("hopper_decode_schedule", 1, threads, 0, &p);
  main.Launch("hopper_decode_main", p.workers, tiling.threads(), tiling.shared_bytes(), &p,
              Start::kEarly);
  if (p.most_slots > 0) {
    const MergeParams merge{p, configuration.type == Type::kF16};
    around.Launch("hopper_decode_merge", kMergeBlocks * multiprocessors, kMergeThreads, 0, &merge,
                  Start::kEarly);
  }
  ++calls_run;
}

int64_t CallsRun() { return calls_run; }

}  // namespace jax_fattn::hopper::decode
