// The Hopper forward's workspace, tensor maps and grid.
#include <algorithm>

#include "xla_ffi/kernels/sm90/forward/params.h"
#include "xla_ffi/kernels/sm90/slices.h"
#include "xla_ffi/launch/eight_bits.h"
#include "xla_ffi/launch/families.h"
#include "xla_ffi/launch/schedule.h"
#include "xla_ffi/launch/tensor_maps.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn {

namespace hopper::forward {
namespace {

constexpr int kWavesWithoutQueue = 3;  // Up to here, zeroing a queue costs more than it gains.
constexpr int kLeastSplitKeys = 512;   // A split has at least about this many.

Variant MainVariant(const Config& config) {
  return {"xla_ffi/kernels/sm90/forward/kernels.cu", "sm_90a", config, {"hopper_forward_main"}};
}

Variant PrepareVariant() {
  return {"xla_ffi/kernels/sm90/forward/prepare.cu",
          "sm_90a",
          {},
          {"hopper_forward_order", "hopper_forward_merge"}};
}

Slices SlicesOf(const Shape& shape) { return {int(shape.head_size), int(shape.value_size)}; }

int WorkersOf(const Shape& shape) { return DeviceMultiprocessors() / SlicesOf(shape).count(); }

std::vector<const Config*> ConfigsOf(const Shape& shape) {
  if (shape.other_config.text.empty()) return {&shape.config};
  return {&shape.config, &shape.other_config};
}

std::vector<Variant> Variants(const Problem& problem, int) {
  std::vector<Variant> variants = {PrepareVariant()};
  for (const Config* config : ConfigsOf(problem)) variants.push_back(MainVariant(*config));
  if (problem.mask.cells.data || problem.has_ids) variants.push_back(ScheduleVariant());
  if (problem.eight_bits) variants.push_back(eight_bits::VariantOf(problem.config));
  return variants;
}

// These two point `p` into the workspace, and return the size of that.
size_t LayOutQueue(const Shape& shape, void* workspace, Params& p, SpanParams& runs) {
  Arena arena(workspace);
  p.queue = arena.Take<WorkQueue>(1);
  if (shape.spans || shape.has_lengths) p.order = arena.Take<Queued>(shape.sequence_count() + 32);
  if (shape.has_ids) LayOut(runs, shape.rows, shape.q_len, shape.spans, arena);
  return arena.bytes();
}

size_t LayOutJobs(const Shape& shape, int slots, void* workspace, Params& p) {
  Arena arena(workspace);
  int width = 0;
  p.lists.count = 0;
  for (const Config* config : ConfigsOf(shape)) {
    Jobs& jobs = p.lists.ways[p.lists.count++] = {};
    jobs.heads = shape.rows * shape.kv_heads, jobs.group = shape.group;
    jobs.strips = CeilDiv<int64_t>(shape.q_len, kUnitQueries);
    jobs.width = (*config)["WARPGROUPS"], width = std::max(width, jobs.width);
    (shape.mask_differs_within_group ? jobs.apart : jobs.interleaved) = shape.group;
    jobs.by_rows = p.goes_by_rows * shape.rows;
    jobs.step_tokens = (*config)["KEY_TILE"];
    jobs.least_steps = CeilDiv(kLeastSplitKeys, jobs.step_tokens), jobs.most_slots = slots;
    LayOut(jobs, arena);
  }
  const int64_t vectors = int64_t{slots} * width * kUnitQueries;
  p.split_out = arena.Take<float>(vectors * shape.value_size);
  p.split_totals = arena.Take<Totals>(vectors);
  return arena.bytes();
}

// The lowering cannot know a shard's size, so the launch takes as many as it finds room for.
int SlotsIn(size_t bytes, const Shape& shape) {
  const int most = shape.kv_len >= 3 * kLeastSplitKeys ? 2 * WorkersOf(shape) : 0;
  int slots = 0;
  for (int more = 256; more > 0; more /= 2) {
    if (slots + more <= most && ForwardBytes(shape, slots + more) <= bytes) slots += more;
  }
  return slots;
}

Params ParamsOf(const Problem& problem) {
  Params p{};
  p.sequences = problem.sequences, p.ids = problem.ids, p.mask = problem.mask;
  p.score = problem.score, p.dropout = problem.dropout, p.goes_by_rows = problem.GoesByRows();
  p.rows = problem.rows, p.kv_heads = problem.kv_heads, p.group = problem.group;
  p.q_len = problem.q_len, p.kv_len = problem.kv_len, p.value_size = problem.value_size;
  p.warpgroups = problem.config["WARPGROUPS"];
  p.items = p.rows * p.kv_heads * p.ItemsPerHead(p.q_len);
  p.sinks = problem.sinks, p.out = problem.out, p.lse = problem.lse;
  p.max_logits = problem.max_logits, p.remainders = problem.remainders;
  p.descale = problem.descale;
  return p;
}

void LaunchMain(const Problem& problem, const Config& config, const Params& p, Stream stream) {
  const uint32_t keys = config["KEY_TILE"];
  const VectorMaps maps{problem, kUnitQueries, keys};
  MainParams main{{}, {}, {}, BitsMap(p.mask.bits, BitColumns(keys)), BiasMap(p.score.bias),
                  p,  {}, {}};
  if (!config["HAS_FP8_VALUES"]) main.value = maps.value();
  if (problem.eight_bits) {
    eight_bits::MapOperands(problem, keys, main);
  } else {
    main.query = maps.query(), main.key = maps.key();
  }
  const int blocks =
      SlicesOf(problem).count() * std::min(WorkersOf(problem), p.queue ? kLargestInt : p.items);
  Module(MainVariant(config), stream)
      .Launch("hopper_forward_main", blocks, 128 * (config["WARPGROUPS"] + 1), kSharedBytes, &main,
              p.mask.cells.data ? Start::kEarly : Start::kInTurn);
}

void LaunchUnmasked(const Problem& problem, Stream stream, const Workspace& workspace) {
  Params p = ParamsOf(problem);
  SpanParams runs{};
  LayOutQueue(problem, workspace.Take(ForwardBytes(problem, 0)), p, runs);
  if (problem.has_ids) p.sequences = CutIntoRuns(problem, runs, stream), p.is_mixed = runs.is_mixed;
  if (p.order) {
    Module(PrepareVariant(), stream).Launch("hopper_forward_order", 1, kPrepareThreads, 0, &p);
  } else if (p.items > kWavesWithoutQueue * WorkersOf(problem)) {
    ZeroBytes(p.queue, sizeof(WorkQueue), stream);
  } else {
    p.queue = nullptr;
  }
  LaunchMain(problem, problem.config, p, stream);
}

void LaunchMasked(const Problem& problem, Stream stream, const Workspace& workspace) {
  const int slots = SlotsIn(workspace.bytes, problem);
  Params p = ParamsOf(problem);
  LayOutJobs(problem, slots, workspace.Take(ForwardBytes(problem, slots)), p);
  for (int way = 0; way < p.lists.count; ++way)
    p.lists.ways[way].step_time = problem.step_times[way];
  FillQueues(p.mask, p.lists, WorkersOf(problem), stream);
  for (p.way = 0; p.way < p.lists.count; ++p.way) {
    p.queue = &p.lists.ways[p.way].queue->work;
    LaunchMain(problem, *ConfigsOf(problem)[p.way], p, stream);
  }
  if (slots == 0) return;
  const MergeParams merge{p, problem.type};
  Module(PrepareVariant(), stream)
      .Launch("hopper_forward_merge", slots, kMergeThreads, 0, &merge, Start::kEarly);
}

void Launch(const Problem& problem, Stream stream, const Workspace& workspace) {
  RequireCountable(problem.rows *
                   std::max({problem.q_len * problem.heads(), problem.kv_len, problem.spans}));
  if (problem.eight_bits) eight_bits::MakeOperands(problem, stream);
  (problem.mask.cells.data ? LaunchMasked : LaunchUnmasked)(problem, stream, workspace);
  NoteLaunch(problem.eight_bits ? "hopper_forward_8_bits" : "hopper_forward", problem);
}

}  // namespace
}  // namespace hopper::forward

const Family kHopperForward{true, hopper::forward::Variants, hopper::forward::Launch};

size_t ForwardBytes(const Shape& shape, int slots) {
  hopper::forward::Params p{};
  hopper::SpanParams runs{};
  return shape.config["HAS_MASK"] ? hopper::forward::LayOutJobs(shape, slots, nullptr, p)
                                  : hopper::forward::LayOutQueue(shape, nullptr, p, runs);
}

}  // namespace jax_fattn
