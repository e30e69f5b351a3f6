#include "xla_ffi/launch/forward.h"

#include <algorithm>
#include <atomic>

#include "xla_ffi/launch/forward_jobs.h"
#include "xla_ffi/launch/soft_cap.h"
#include "xla_ffi/launch/tensor_maps.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn::hopper::forward {
namespace {

// Up to here, zeroing a queue costs more than its balance gains.
constexpr int kWavesWithoutQueue = 3;

std::atomic<int64_t> calls_run = 0;

Params ParamsOf(const Call& call) {
  Params p{};
  p.sequences = call.sequences, p.ids = call.ids, p.mask = call.mask;
  p.terms = call.terms;
  p.goes_by_rows = GoesByRows(call.terms, call.rows, call.kv_heads * call.group);
  p.rows = call.rows, p.kv_heads = call.kv_heads, p.group = call.group;
  p.q_len = call.sequences.tokens[kQuerySide], p.kv_len = call.sequences.tokens[kKeySide];
  p.value_size = call.configuration.value_size;
  p.warpgroups = call.configuration.ways[0].tiling.warpgroups;
  p.items = p.rows * p.kv_heads * p.ItemsPerHead(p.q_len);
  p.scale = call.configuration.has_cap ? call.soft_cap : call.scale;
  p.inner_scale = InnerScale(call.scale, call.soft_cap);
  p.sinks = call.sinks, p.out = call.out, p.lse = call.lse, p.max_logits = call.max_logits,
  p.remainders = call.remainders;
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

void LaunchMain(const Call& call, const Tiling& tiling, const Params& p, Stream stream) {
  const Configuration& configuration = call.configuration;
  const Vectors query{call.query, p.rows, p.q_len, p.kv_heads * p.group, configuration.head_size},
      key{call.key, p.rows, p.kv_len, p.kv_heads, configuration.head_size},
      value{call.value, p.rows, p.kv_len, p.kv_heads, configuration.value_size};
  const MainParams main{
      query.ClippedMap(kUnitQueries), key.ClippedMap(tiling.keys),
      value.ClippedMap(tiling.keys),  BitsMap(p.mask.bits, BitColumns(tiling.keys)),
      BiasMap(p.terms.bias),          p};
  const int blocks = std::min(DeviceMultiprocessors(), p.queue ? kLargestInt : p.items);
  Module(MainVariant(configuration, tiling), stream)
      .Launch("hopper_forward_main", blocks, 128 * (tiling.warpgroups + 1), kSharedBytes, &main,
              configuration.has_mask && p.way == 0 ? Start::kEarly : Start::kInTurn);
}

void RunUnmasked(const Call& call, Stream stream, const Workspace& workspace) {
  const Scratch scratch = call.ScratchIn(workspace.Take(call.ScratchIn(nullptr).bytes));
  Params p = ParamsOf(call);
  if (scratch.order) {
    FillQueue(call, scratch, stream, p);
  } else if (p.items > kWavesWithoutQueue * DeviceMultiprocessors()) {
    p.queue = scratch.queue;
    ZeroBytes(p.queue, sizeof(WorkQueue), stream);
  }
  LaunchMain(call, call.configuration.ways[0].tiling, p, stream);
}

void RunMasked(const Call& call, Stream stream, const Workspace& workspace) {
  const bool may_split = call.sequences.tokens[kKeySide] >= 3 * kLeastSplitKeys;
  const int slots = SlotsIn(workspace.bytes, call, may_split * 2 * DeviceMultiprocessors());
  Params p = ParamsOf(call);
  LayOutJobs(call, slots, workspace.Take(JobBytes(call, slots)), p);
  FillQueues(p.mask, p.lists, stream);
  for (p.way = 0; p.way < p.lists.count; ++p.way) {
    p.queue = &p.lists.ways[p.way].queue->work;
    LaunchMain(call, call.configuration.ways[p.way].tiling, p, stream);
  }
  if (slots == 0) return;
  const MergeParams merge{p, call.configuration.type == Type::kF16};
  Module(PrepareVariant(), stream).Launch("hopper_forward_merge", slots, kMergeThreads, 0, &merge);
}

}  // namespace

void Run(const Call& call, Stream stream, const Workspace& workspace) {
  (call.configuration.has_mask ? RunMasked : RunUnmasked)(call, stream, workspace);
  ++calls_run;
}

int64_t CallsRun() { return calls_run; }

}  // namespace jax_fattn::hopper::forward
