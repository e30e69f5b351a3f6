// The workspace and the small kernels that both decoding kernels have.
#include "xla_ffi/launch/decoding.h"

#include <algorithm>

#include "xla_ffi/runtime/arena.h"

namespace jax_fattn {

namespace decoding {
namespace {

// Points `p` into the workspace, and returns the size of that.
size_t LayOutWorkspace(const Shape& shape, int64_t slots, void* workspace, Params& p) {
  Arena arena(workspace);
  p.schedule = arena.Take<Schedule>(1);
  p.scheduled = arena.Take<Scheduled>(shape.sequence_count());
  const int64_t lists = shape.config["ASKS_MASK"] * shape.rows * shape.kv_heads;
  p.lists = arena.Take<int32_t>(lists * CeilDiv<int64_t>(shape.kv_len, kOctet));
  p.list_lengths = arena.Take<int32_t>(lists);
  p.split_out = arena.Take<float>(slots * shape.value_size);
  p.split_totals = arena.Take<Totals>(slots);
  return arena.bytes();
}

// A slot holds one vector of one split.
int64_t SlotsIn(size_t bytes, const Problem& problem) {
  if (problem.has_fixed_split) return FixedDecodeSlots(problem);
  // A key of float32 takes about four times as long.
  if (problem.kv_len * (problem.type == Type::kF32 ? 4 : 1) <= kUnsplitKeys) return 0;
  const int64_t spare = int64_t(bytes) - int64_t(DecodeBytes(problem, 0) + 2 * Arena::kAlignment);
  return Clamp(spare / int64_t(4 * problem.value_size + sizeof(Totals)), 0, kSaturated);
}

Params ParamsOf(const Problem& problem, const Grid& grid) {
  Params p{};
  p.sequences = problem.sequences, p.score = problem.score;
  p.bits = problem.mask.bits;
  p.is_key_mask = problem.is_key_mask;
  p.max_logits = problem.max_logits;
  p.table = problem.page_table, p.factors = problem.cache_factors;
  p.drafts = problem.drafts, p.drafts_stride = problem.drafts_stride,
  p.draft_tokens = problem.draft_tokens;
  p.rows = problem.rows, p.kv_heads = problem.kv_heads, p.group = problem.group;
  p.q_len = problem.q_len, p.value_size = problem.value_size;
  p.pages = problem.pages, p.page_size = Divisor::Of(problem.page_size);
  p.per_row = Divisor::Of(p.sequences.per_row), p.by_group = Divisor::Of(p.group);
  p.key_tile = Divisor::Of(grid.key_tile), p.item_vectors = Divisor::Of(grid.item_vectors);
  p.workers = grid.workers;
  p.has_fixed_split = problem.has_fixed_split;
  p.query = problem.query, p.key = problem.key, p.value = problem.value, p.sinks = problem.sinks;
  p.out = problem.out, p.lse = problem.lse, p.remainders = problem.remainders;
  return p;
}

}  // namespace

Variant SmallKernels(std::string architecture) {
  return {"xla_ffi/kernels/decoding/around.cu",
          std::move(architecture),
          {},
          {"decoding_lists", "decoding_schedule", "decoding_merge"}};
}

void Run(const Problem& problem, const Grid& grid, const Module& small, const Workspace& workspace,
         const std::function<void(const Params&)>& launch_main) {
  RequireCountable(std::max(problem.rows * problem.q_len * problem.heads(),
                            problem.pages * problem.page_size / 2));
  Params p = ParamsOf(problem, grid);
  p.most_slots = SlotsIn(workspace.bytes, problem);
  LayOutWorkspace(problem, p.most_slots, workspace.Take(DecodeBytes(problem, p.most_slots)), p);

  const int threads =
      std::min<int64_t>(CeilDiv<int64_t>(2 * problem.sequence_count(), 32) * 32, kScheduleThreads);
  if (p.bits.data) {
    const int listing = std::min(CeilDiv(p.octets(), kOctetsOfAThread * 32) * 32, kListThreads);
    small.Launch("decoding_lists", p.rows * p.kv_heads, listing, 0, &p);
  }
  small.Launch("decoding_schedule", 1, threads, 0, &p, p.bits.data ? grid.start : Start::kInTurn);
  launch_main(p);
  if (p.most_slots > 0) {
    const MergeParams merge{p, problem.type == Type::kF16, problem.type == Type::kF32};
    small.Launch("decoding_merge", kMergeBlocks * DeviceMultiprocessors(), kMergeThreads, 0, &merge,
                 grid.start);
  }
}

}  // namespace decoding

size_t DecodeBytes(const Shape& shape, int64_t slots) {
  decoding::Params p;
  return decoding::LayOutWorkspace(shape, slots, nullptr, p);
}

int64_t FixedDecodeSlots(const Shape& shape) {
  using namespace decoding;
  const int64_t keys = CeilDiv<int64_t>(shape.kv_len, kOctet) * kOctet;  // As a mask lists them.
  const int64_t splits = CeilDiv<int64_t>(keys, kFixedSplitKeys);
  const int64_t per_head =
      std::min<int64_t>(shape.q_len * splits, FixedSplits(keys, shape.is_paged));
  return splits > 1 ? shape.sequence_count() * shape.heads() * per_head : 0;
}

}  // namespace jax_fattn
