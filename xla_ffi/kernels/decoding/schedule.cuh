// One block splits the sequences' keys, and numbers their items.
//
// The queue has the sequences with many queries first, whose splits would be dear to merge. A split
// is a share of the work that is left at its place in the queue. So splits shrink towards the end,
// and the blocks finish together, whatever the lengths and however fast each item runs.
#pragma once

#include "xla_ffi/kernels/common/block.cuh"
#include "xla_ffi/kernels/decoding/params.h"

namespace jax_fattn::decoding {

inline constexpr int kMostSplits = 264;
// A split has at least so many keys: with a narrow value, with a wide one, and for each vector.
inline constexpr int kLeastKeys = 256, kLeastWideKeys = 2048, kKeysForEachVector = 24;
// One wave may be uneven by a share that grows in these steps.
inline constexpr float kSlackStep = 0.1f, kMostSlack = 0.55f;
inline constexpr float kEvenWaves = 1.04f;  // Several may last so much longer than an even share.
inline constexpr float kLeadOfTheFirstQueue = 1.25f;

// Every sequence comes up twice: among those with few queries, and among the rest. One is empty.
INLINE Scheduled Describe(const Params& p, int index, int sequences) {
  if (index >= 2 * sequences) return {};
  const bool wants_many = index >= sequences;
  const int sequence = (1 + wants_many) * sequences - 1 - index;
  const int row = p.per_row.Quotient(sequence), in_row = p.per_row.Remainder(sequence);
  const Extent queries = p.sequences.Get(row, in_row, kQuerySide);
  const Extent keys = p.sequences.Get(row, in_row, kKeySide);
  if ((queries.length * p.group > kUnitVectors) != wants_many) return {};
  int listed = 0;
#pragma unroll 8
  for (int head = 0; p.bits.data && head < p.kv_heads; ++head)
    listed = max(listed, __ldcg(p.list_lengths + row * p.kv_heads + head));
  return {sequence, int(queries.start), int(queries.length),
          p.bits.data ? kOctet * listed : int(keys.length)};
}

// All threads call this. `left` is the work from this sequence on, and `work` all that has been
// counted.
INLINE int CountSplits(const Params& p, const Scheduled& own, float tiles, float left, float work) {
  const int vectors = own.queries * p.group, per_split = p.ItemsPerHead(own) * p.kv_heads;
  const float share = __fdividef(work, p.workers);
  const float most = fminf(__fdividef(p.most_slots, vectors * p.kv_heads), kMostSplits);
  // A split must outweigh its start and its results, unless that would leave blocks idle.
  const int least_keys = max(p.value_size > 256 ? kLeastWideKeys : kLeastKeys,
                             kKeysForEachVector * min(vectors, p.item_vectors.value));
  const float least = fminf(ceilf(share), p.key_tile.RoundedUp(least_keys));

  // Nothing beats one wave, if it is about as even as such splits could make the end.
  const bool is_whole = 2 * p.rows * p.per_row.value <= blockDim.x;
#pragma unroll 1
  for (float slack = kSlackStep; is_whole && slack < kMostSlack; slack += kSlackStep) {
    const int splits = fmaxf(ceilf(__fdividef(tiles, (1 + slack) * share + 0.5f)), 1);
    int items = 0;
    SumBeforeThread(min(per_split, p.workers + 1) * min(splits, p.workers + 1), items);
    if (items <= p.workers) return fminf(splits, most);
    if (!__syncthreads_or(vectors && slack * share < 0.5f * least)) break;
  }
  // Nor does anything beat several that are nearly full. Those keep the memory busy to the end.
  if (is_whole) {
    int items = 0;
    SumBeforeThread(min(per_split, kSaturated), items);
    if (!__syncthreads_or(vectors && CeilDiv(items, p.workers) * tiles > kEvenWaves * share))
      return 1;
  }
  const float wanted = __fdividef(2 * p.workers * tiles, left) + 0.5f;
  return tiles && vectors ? fminf(fminf(wanted, __fdividef(tiles + 0.5f, least)), most) : 1;
}

INLINE void MakeSchedule(const Params& p) {
  const int sequences = p.rows * p.sequences.per_row;
  __shared__ struct {
    int work, items;
  } few;  // The totals of the sequences with few queries.
  int listed = 0, work = 0, items = 0, slots = 0, merged = 0;
  for (int first = 0; first < 2 * sequences; first += blockDim.x) {
    Scheduled own = Describe(p, first + threadIdx.x, sequences);
    const int per_head = p.ItemsPerHead(own), per_split = per_head * p.kv_heads;
    const int vectors = own.queries * p.group * p.kv_heads;
    const Range middle = p.KeysOf(own, per_head / 2);
    const int keys = middle.end - middle.begin, tiles = p.key_tile.RoundedUp(keys);

    const int own_work = Clamp(int64_t{per_split} * tiles, 0, kSaturated);
    const int left = SumBeforeThread(own_work, work) + own_work;
    const int fixed = uint32_t(FixedSplits(keys, p.table.data)) / max(own.queries, 1);
    own.splits = p.has_fixed_split ? min(min(CeilDiv(keys, kFixedSplitKeys), fixed), kMostSplits)
                                   : CountSplits(p, own, tiles, left, work);
    const int own_slots = own.splits > 1 ? own.splits * vectors : 0;
    own.slots = SumBeforeThread(own_slots, slots) + own_slots;
    if (own_slots == 0 || own.slots > p.most_slots) own.splits = 1;

    const int own_merged = own.splits > 1 ? vectors : 0;
    own.merged = SumBeforeThread(own_merged, merged) + own_merged;
    own.items = SumBeforeThread(own.splits * per_split, items) + own.splits * per_split;
    const int place = SumBeforeThread(own.queries > 0, listed);
    if (own.queries > 0) p.scheduled[place] = own;
    work = min(work, 256 * kSaturated), slots = min(slots, p.most_slots);
    if (first + threadIdx.x == sequences - 1) few = {min(left, work), own.items};
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    // Those with many are bound by the tensor cores and the others by memory, so both run at once.
    // The first get more than their share of the blocks, since only the others end in small splits.
    const float share = __fdividef(work - few.work + 1, work + 1);
    const int many = items - few.items;
    const int blocks = min(min(int(kLeadOfTheFirstQueue * share * p.workers) + 1, p.workers), many);
    p.schedule->queues[0] = {blocks, many},
    p.schedule->queues[1] = {many + p.workers - blocks, items};
    p.schedule->first_blocks = blocks, p.schedule->sequences = listed, p.schedule->merged = merged;
  }
}

}  // namespace jax_fattn::decoding
