// The warp that takes items from the queue and works out their units, a lane for each. Long items
// come first, so that the blocks finish together, and those that share keys meet in L2.
#ifndef XLA_FFI_KERNELS_SM90_FORWARD_SCHEDULER_CUH_
#define XLA_FFI_KERNELS_SM90_FORWARD_SCHEDULER_CUH_

#include "xla_ffi/kernels/common/queue.cuh"
#include "xla_ffi/kernels/sm90/forward/shared.cuh"

namespace jax_fattn::hopper::forward {

// The items of a call with no lengths are those of one sequence that has the heads of every row.
INLINE Queued WholeRows(const Params& p) { return {0, p.items, 0, 0, p.q_len, 0, p.kv_len, 0}; }

// Indices only grow, so the search goes on from the last one's `place`.
INLINE Queued FindSequence(const Params& p, int index, int& place) {
  uint32_t later;
  while (!(later = __ballot_sync(~0u, p.order[place + Lane()].end_item > index))) place += 32;
  place += __ffs(later) - 1;
  return p.order[place];
}

INLINE HeadAndTile Locate(const Params& p, const Queued& sequence, int index, uint32_t tiles) {
  // Causal tiles differ in length. With a few in a section for each block, one that finishes a long
  // tile takes a short one.
  const bool is_triangular = p.sequences.right != kOpen && p.sequences.left >= sequence.keys / 4;
  const int section = is_triangular ? CeilDiv(3 * gridDim.x, tiles) : 1;
  const int heads = p.order ? p.kv_heads : p.rows * p.kv_heads;
  return AtPlace(index - sequence.first_item, heads, tiles, section);
}

INLINE Unit UnitOf(const Params& p, const Queued& sequence, int index) {
  const auto [heads_before, tile] = Locate(p, sequence, index, p.ItemsPerHead(sequence.queries));
  const int row = sequence.row + uint32_t(heads_before) / p.kv_heads;
  // The heads of a group are neighbours, since they see the same keys. The last units come first,
  // which leaves any idle warpgroup to the shortest item.
  const int units = CeilDiv(sequence.queries, kUnitQueries) * p.group;
  const int number = units - (tile + 1) * kWarpgroups + Lane();
  const bool exists = Lane() < kWarpgroups && number >= 0;
  const uint32_t inside = exists ? number : 0;
  const int position = inside / p.group * kUnitQueries;
  const int queries = exists ? min(sequence.queries - position, kUnitQueries) : 0;

  // Far enough to hide nothing, near enough that no position added to it overflows.
  constexpr int kFar = 1 << 29;
  const Sequences& band = p.sequences;
  const int diagonal = position + (band.bottom_right ? sequence.keys - sequence.queries : 0);
  const int lowest = diagonal - int(Clamp(band.left, -kFar, kFar));
  const int highest = diagonal + int(Clamp(band.right, -kFar, kFar));
  const int begin = min(__reduce_min_sync(~0u, exists ? max(lowest, 0) : kFar), sequence.keys);
  const int end = min(__reduce_max_sync(~0u, exists ? highest + queries : 0), sequence.keys);

  Unit unit;
  unit.kv_head = uint32_t(heads_before) % p.kv_heads;
  unit.first_key = row * p.kv_len + sequence.first_key + begin, unit.keys = max(end - begin, 0);
  unit.to_ids = kHasIds && sequence.compares_ids ? row * (int(p.ids.stride) - p.q_len) : -1;
  unit.head = unit.kv_head * p.group + inside % p.group;
  const int heads = p.kv_heads * p.group, token = sequence.first_query + position;
  unit.first_query = row * p.q_len + token;
  unit.lowest = exists ? lowest - begin : -kFar, unit.highest = exists ? highest - begin : kFar;
  const int head_of_all = row * heads + unit.head;
  unit.destination = {unit.first_query * heads + unit.head, head_of_all * p.q_len + token, queries,
                      p.sinks ? p.sinks[head_of_all] : -Infinity()};
  return unit;
}

// With no queue, the waves run back and forth, so the block with one's longest has the next's
// shortest.
INLINE int NextIndex(const Params& p, uint32_t index) {
  return p.queue ? TakeIndex(p.queue) : index + 2 * (gridDim.x - index % gridDim.x) - 1;
}

INLINE void Schedule(const Params& p, Shared& shared) {
  Cursor<1> at(shared.unit_ring);
  const int count = p.order ? p.queue->count : p.items;
  for (int index = blockIdx.x, place = 0;; index = NextIndex(p, index)) {
    Unit unit{{0, 0, -1}};
    if (index < count)
      unit = UnitOf(p, p.order ? FindSequence(p, index, place) : WholeRows(p), index);
    if (Lane() < kWarpgroups) shared.units[Lane()] = unit, at.full().ArriveExpecting(0);
    if (index >= count) return;
    at.Advance();
    at.WaitUntilEmpty();
  }
}

}  // namespace jax_fattn::hopper::forward

#endif  // XLA_FFI_KERNELS_SM90_FORWARD_SCHEDULER_CUH_
