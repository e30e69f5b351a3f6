// The warp that takes items from the queue and works out their units, a lane for each. Long items
// come first, so that the blocks finish together, and those that share keys meet in L2.
#pragma once

#include "xla_ffi/kernels/sm90/forward/lister.cuh"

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
  const int heads = p.order ? p.kv_heads : p.rows * p.kv_heads, place = index - sequence.first_item;
  const Band band = p.sequences.BandOf(sequence.row);
  const bool is_triangular = band.right != kOpen && band.left >= sequence.keys / 4;
  if (!is_triangular) return AtPlace(place, heads, tiles, 1);
  // Causal tiles differ in length. With a few in the last section for each block, one that finishes
  // a long tile takes a short one. The earlier sections keep their keys and values in L2.
  constexpr uint32_t kCachedBytes = 12 << 20, kLastWaves = 3;
  constexpr uint32_t kCachedKeys = kCachedBytes / (2 * (kSlices.head + kSlices.value));
  const int last = min(CeilDiv(kLastWaves * Workers(), tiles), uint32_t(heads)),
            earlier = heads - last;
  if (place < earlier * tiles)
    return AtPlace(place, earlier, tiles, Clamp(kCachedKeys / (sequence.keys + 1), 1, last));
  const auto [head, tile] = AtPlace(place - earlier * tiles, last, tiles, last);
  return {earlier + head, tile};
}

// Of the sequence's keys, it looks only at those from `from` to `to`.
INLINE Unit UnitOf(const Params& p, const Queued& sequence, const Strip& strip, int from, int to,
                   UnitScore* scores) {
  const int position = strip.number * kUnitQueries;
  const bool exists = strip.exists && position < sequence.queries;
  const int queries = exists ? min(sequence.queries - position, kUnitQueries) : 0;

  const int heads = p.kv_heads * p.group, row = uint32_t(strip.head) / heads;
  const Edges edges = p.sequences.EdgesOf(row, sequence.queries, sequence.keys).From(position, 0);
  int begin = min(__reduce_min_sync(~0u, exists ? max(edges.lowest, from) : kFar), sequence.keys);
  if (!kHasEightBits) begin &= -kKeyAlignment;
  const int end =
      min(__reduce_max_sync(~0u, exists ? edges.highest + queries : 0), min(to, sequence.keys));
  // Only keys that some query sees have 8-bit values.
  if (kHasEightBits)
    begin = begin < end ? begin & -kKeyAlignment : CeilDiv(begin, kKeyAlignment) * kKeyAlignment;

  Unit unit;
  const int token = sequence.first_query + position, key = sequence.first_key + begin;
  unit.head = strip.head - row * heads, unit.kv_head = uint32_t(unit.head) / p.group;
  unit.first_query = row * p.q_len + token;
  unit.first_key = row * p.kv_len + key, unit.keys = max(end - begin, 0);
  const int ids = row * int(p.ids.stride);
  unit.query_ids = kHasIds && sequence.compares_ids ? ids + (kHasMask ? p.kv_len : 0) + token : -1;
  unit.key_ids = ids + key;
  unit.edges = exists ? edges.From(0, begin) : Edges{-kFar, kFar};
  unit.destination = {unit.first_query * heads + unit.head, strip.head * p.q_len + token, queries,
                      p.sinks ? p.sinks[strip.head] : -Infinity()};
  if (kHasUnitScore && Lane() < kWarpgroups) {
    const ScoreParams& all = p.score;
    const int shift =
        all.Shift({sequence.first_query, sequence.queries}, {sequence.first_key, sequence.keys});
    scores[Lane()] = {token,
                      key,
                      kHasDropout ? p.dropout.seeds[strip.head] : Seeds{},
                      token + shift,
                      kHasSlopes ? all.slopes[strip.head] : 0,
                      kHasBias ? all.bias.IndexOf(strip.head) : 0,
                      kHasKeptKeys ? all.kept_keys.IndexOf(strip.head) : 0};
#if HAS_SCALES
    scores[Lane()].scale = TracedScale(all, row);
#endif
#if defined(SCORE_MOD) || defined(MASK_MOD)
    // An idle unit reads terms too.
    if (!exists) scores[Lane()].query = 0;
    scores[Lane()].row = exists ? row : 0, scores[Lane()].head = exists ? unit.head : 0;
#endif
#if HAS_INT8_LOGITS || HAS_FP8_VALUES
    const auto descale = [&](int i) {
      return kHasFp8Inputs ? __int_as_float(p.descale.data[row * p.descale.stride + i]) : 1;
    };
    UnitScore& own = scores[Lane()];
    own.query_line = strip.head, own.key_line = row * p.kv_heads + unit.kv_head;
    own.dot_scale = Score(all, TracedScale(all, row)).scale() * (descale(0) * descale(1));
    own.value_scale = descale(2);
#endif
  }
  return unit;
}

#if HAS_MASK

INLINE int CountItems(const Params& p) { return p.queue->count; }

INLINE void Describe(const Params& p, int index, Shared& shared, MaskedUnit* masked,
                     UnitScore* scores) {
  const Jobs& jobs = p.lists.ways[p.way];
  const Job job = jobs.ordered[index];
  const Strip strip = jobs.StripOf(job.index, Lane());
  const int row = uint32_t(strip.head) / (p.kv_heads * p.group), shift = p.mask.cell_shift;
  const int queries = p.sequences.Get(row, 0, kQuerySide).length,
            keys = p.sequences.Get(row, 0, kKeySide).length;
  const Queued sequence{0, 0, row, 0, queries, 0, keys, p.ids.data != nullptr};
  Unit unit = UnitOf(p, sequence, strip, job.begin << shift, job.end << shift, scores);
  if (job.slot >= 0) {
    unit.destination = {-1, (job.slot * kWarpgroups + Lane()) * kUnitQueries,
                        unit.destination.queries, -Infinity()};
  }
  if (Lane() >= kWarpgroups) return;
  const Mask& mask = p.mask;
  shared.units[Lane()] = unit;
  const int query = strip.number * kUnitQueries;
  masked[Lane()] = {{unit.edges, unit.keys},
                    {unit.query_ids, unit.destination.queries, unit.key_ids},
                    {query, unit.first_key - row * p.kv_len, mask.ranges.IndexOf(strip.head),
                     mask.blocks.IndexOf(strip.head)},
                    mask.cells.IndexOf(strip.head),
                    mask.bits.IndexOf(strip.head),
                    mask.bits.lines > 1 ? query / kQueriesPerWord : 0};
}

class Publisher {
 public:
  INLINE explicit Publisher(Shared& shared) : shared_(shared), lists_(shared.list_pipeline) {}

  INLINE void Publish(const Params& p, int index, Mbarrier full) {
    const int stage = items_++ % kItemStages;
    MaskedUnit* const units = shared_.masked_units[stage];
    Describe(p, index, shared_, units, shared_.scores + stage * kWarpgroups);
    if (Lane() < kWarpgroups) full.ArriveExpectTx(0);
    __syncwarp();
    Lister(p.mask, shared_, units).Run(lists_);
  }

 private:
  Shared& shared_;
  PipelineState<kListStages> lists_;
  uint32_t items_ = 0;
};

#else

INLINE int CountItems(const Params& p) { return p.order ? p.queue->count : p.items; }

INLINE void Describe(const Params& p, int index, int& place, Shared& shared, UnitScore* scores) {
  const Queued sequence = p.order ? FindSequence(p, index, place) : WholeRows(p);
  const auto [heads_before, tile] = Locate(p, sequence, index, p.ItemsPerHead(sequence.queries));
  // The heads of a group are neighbours, since they see the same keys. The last units come first,
  // which leaves any idle warpgroup to the shortest item.
  const int units = CeilDiv(sequence.queries, kUnitQueries) * p.group;
  const int number = units - (tile + 1) * kWarpgroups + Lane();
  const bool exists = Lane() < kWarpgroups && number >= 0;
  const uint32_t inside = exists ? number : 0;
  const int kv_head = kHasBias && p.goes_by_rows && !p.order
                          ? HeadByRows(heads_before, p.rows, p.kv_heads)
                          : sequence.row * p.kv_heads + heads_before;
  const int first_head = kv_head * p.group;
  const Strip strip{int(first_head + inside % p.group), int(inside / p.group), exists};
  const Unit unit = UnitOf(p, sequence, strip, 0, sequence.keys, scores);
  if (Lane() < kWarpgroups) shared.units[Lane()] = unit;
}

class Publisher {
 public:
  INLINE explicit Publisher(Shared& shared) : shared_(shared) {}

  INLINE void Publish(const Params& p, int index, Mbarrier full) {
    Describe(p, index, place_, shared_, shared_.scores + items_++ % kItemStages * kWarpgroups);
    if (Lane() < kWarpgroups) full.ArriveExpectTx(0);
  }

 private:
  Shared& shared_;
  int place_ = 0;
  uint32_t items_ = 0;
};

#endif

// With no queue, the waves run back and forth, so the block with one's longest has the next's
// shortest.
INLINE int NextIndex(const Params& p, Agreement& agreement, uint32_t index) {
  return p.queue ? agreement.OnNextItem(p.queue) : index + 2 * (Workers() - index % Workers()) - 1;
}

INLINE void RunScheduler(const Params& p, Shared& shared) {
  PipelineState<1> at(shared.unit_pipeline);
  Publisher publisher(shared);
  Agreement agreement(shared);
  const int count = CountItems(p);
  for (int index = Worker(); index < count; index = NextIndex(p, agreement, index)) {
    publisher.Publish(p, index, at.full());
    at.Advance();
    at.WaitUntilEmpty();
  }
  if (Lane() >= kWarpgroups) return;
  shared.units[Lane()] = {{0, 0, -1}};
  at.full().ArriveExpectTx(0);
}

}  // namespace jax_fattn::hopper::forward
