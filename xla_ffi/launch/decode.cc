// The decoding kernel's workspace and grids.
#include <algorithm>

#include "xla_ffi/kernels/sm90/decode/params.h"
#include "xla_ffi/launch/families.h"
#include "xla_ffi/launch/tensor_maps.h"
#include "xla_ffi/runtime/arena.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn {

namespace hopper::decode {
namespace {

std::vector<Variant> Variants(const Problem& problem, int) {
  return {
      {"xla_ffi/kernels/sm90/decode/around.cu",
       "sm_90a",
       {},
       {"hopper_decode_lists", "hopper_decode_schedule", "hopper_decode_merge"}},
      {"xla_ffi/kernels/sm90/decode/kernels.cu", "sm_90a", problem.config, {"hopper_decode_main"}}};
}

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

Params ParamsOf(const Problem& problem, const Tiling& tiling) {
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
  p.key_tile = Divisor::Of(tiling.keys),
  p.item_vectors = Divisor::Of(tiling.item_vectors(p.value_size));
  p.workers = DeviceMultiprocessors() * tiling.blocks_per_multiprocessor();
  p.has_fixed_split = problem.has_fixed_split;
  p.query = problem.query, p.key = problem.key, p.value = problem.value, p.sinks = problem.sinks;
  p.out = problem.out, p.lse = problem.lse, p.remainders = problem.remainders;
  return p;
}

MainParams WithMaps(const Problem& problem, const Params& p) {
  const int64_t element_bytes = problem.stored == Type::kF32     ? 4
                                : problem.stored == problem.type ? 2
                                                                 : 1;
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
  RequireCountable(std::max(problem.rows * problem.q_len * problem.heads(),
                            problem.pages * problem.page_size / 2));
  Tiling tiling{};
  tiling.warpgroups = problem.config["WARPGROUPS"], tiling.keys = problem.config["KEY_TILE"];
  tiling.stored_stages = problem.config["STORED_STAGES"];
  Params p = ParamsOf(problem, tiling);
  p.most_slots = SlotsIn(workspace.bytes, problem);
  LayOutWorkspace(problem, p.most_slots, workspace.Take(DecodeBytes(problem, p.most_slots)), p);

  const std::vector<Variant> variants = Variants(problem, kHopper);
  const Module around(variants[0], stream), main(variants[1], stream);
  const int threads =
      std::min<int64_t>(CeilDiv<int64_t>(2 * problem.sequence_count(), 32) * 32, kScheduleThreads);
  if (p.bits.data) {
    const int listing = std::min(CeilDiv(p.octets(), kOctetsOfAThread * 32) * 32, kListThreads);
    around.Launch("hopper_decode_lists", p.rows * p.kv_heads, listing, 0, &p);
  }
  around.Launch("hopper_decode_schedule", 1, threads, 0, &p,
                p.bits.data ? Start::kEarly : Start::kInTurn);
  const MainParams with_maps = WithMaps(problem, p);
  main.Launch("hopper_decode_main", p.workers, tiling.threads(), tiling.shared_bytes(), &with_maps,
              Start::kEarly);
  if (p.most_slots > 0) {
    const MergeParams merge{p, problem.type == Type::kF16, problem.type == Type::kF32};
    around.Launch("hopper_decode_merge", kMergeBlocks * DeviceMultiprocessors(), kMergeThreads, 0,
                  &merge, Start::kEarly);
  }
  NoteLaunch("hopper_decode", problem);
}

}  // namespace
}  // namespace hopper::decode

const Family kHopperDecode{true, hopper::decode::Variants, hopper::decode::Launch};

size_t DecodeBytes(const Shape& shape, int64_t slots) {
  hopper::decode::Params p;
  return hopper::decode::LayOutWorkspace(shape, slots, nullptr, p);
}

int64_t FixedDecodeSlots(const Shape& shape) {
  using namespace hopper::decode;
  const int64_t keys = CeilDiv<int64_t>(shape.kv_len, kOctet) * kOctet;  // As a mask lists them.
  const int64_t splits = CeilDiv<int64_t>(keys, kFixedSplitKeys);
  const int64_t per_head =
      std::min<int64_t>(shape.q_len * splits, FixedSplits(keys, shape.is_paged));
  return splits > 1 ? shape.sequence_count() * shape.heads() * per_head : 0;
}

}  // namespace jax_fattn
