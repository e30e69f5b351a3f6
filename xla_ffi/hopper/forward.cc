#include "xla_ffi/hopper/forward.h"

#include <algorithm>
#include <atomic>
#include <cfloat>

#include "xla_ffi/hopper/tensor_maps.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn::hopper::forward {
namespace {

// Up to here, zeroing a queue costs more than its balance gains.
constexpr int kWavesWithoutQueue = 3;

std::atomic<int64_t> calls_run = 0;

Params ParamsOf(const Call& call) {
  Params p{};
  p.sequences = call.sequences, p.ids = call.ids;
  p.rows = call.rows, p.kv_heads = call.kv_heads, p.group = call.group;
  p.q_len = call.sequences.tokens[kQuerySide], p.kv_len = call.sequences.tokens[kKeySide];
  p.value_size = call.configuration.value_size;
  p.warpgroups = call.configuration.tiling.warpgroups;
  p.items = p.rows * p.kv_heads * p.ItemsPerHead(p.q_len);
  p.scale = call.configuration.has_cap ? call.soft_cap : call.scale;
  p.inner_scale =
      call.configuration.has_cap ? std::min<double>(call.scale / call.soft_cap, FLT_MAX) : 0;
  p.sinks = call.sinks, p.out = call.out, p.residual = call.residual,
  p.max_logits = call.max_logits;
  return p;
}

void FillQueue(const Call& call, const Scratch& scratch, Stream stream, Params& p) {
  const Module kernels(PrepareVariant(), stream);
  if (call.ids.data) {
    const SpanParams spans{call.sequences, call.ids,         int32_t(call.capacity),
                           scratch.spans,  scratch.is_mixed, scratch.seen};
    kernels.Launch("hopper_forward_spans", call.rows, kPrepareThreads, 0, &spans);
    p.sequences.spans = {scratch.spans, 4 * call.capacity}, p.sequences.per_row = call.capacity;
    p.is_mixed = scratch.is_mixed;
  }
  p.queue = scratch.queue, p.order = scratch.order;
  kernels.Launch("hopper_forward_order", 1, kPrepareThreads, 0, &p);
}

}  // namespace

void Run(const Call& call, Stream stream, const Workspace& workspace) {
  const Configuration& configuration = call.configuration;
  const Module kernel(MainVariant(configuration), stream);
  const Scratch scratch =
      call.ScratchIn(workspace.Take(call.ScratchIn(nullptr).bytes, Capture(stream)));
  const int workers = DeviceMultiprocessors();
  Params p = ParamsOf(call);
  if (scratch.order) {
    FillQueue(call, scratch, stream, p);
  } else if (p.items > kWavesWithoutQueue * workers) {
    p.queue = scratch.queue;
    ZeroBytes(p.queue, sizeof(WorkQueue), stream);
  }
  const Vectors query{call.query, p.rows, p.q_len, p.kv_heads * p.group, configuration.head_size},
      key{call.key, p.rows, p.kv_len, p.kv_heads, configuration.head_size},
      value{call.value, p.rows, p.kv_len, p.kv_heads, configuration.value_size};
  const int keys = configuration.tiling.keys;
  const MainParams main{query.ClippedMap(kUnitQueries), key.ClippedMap(keys),
                        value.ClippedMap(keys), p};
  const int blocks = p.queue ? workers : std::min(workers, p.items);
  kernel.Launch("hopper_forward_main", blocks, 128 * (p.warpgroups + 1), kSharedBytes, &main);
  ++calls_run;
}

int64_t CallsRun() { return calls_run; }

}  // namespace jax_fattn::hopper::forward
