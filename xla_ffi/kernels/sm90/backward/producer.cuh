// The warp that takes items from the queue and loads their tiles, running ahead of the others.
#pragma once

#include "xla_ffi/kernels/sm90/backward/walk.cuh"

namespace jax_fattn::hopper::backward {

INLINE Coverage CoverageOf(const TileBounds& tile, int first_key, bool compares_ids) {
  const Edges edges = tile.edges.From(0, first_key);
  const int keys = min(tile.keys - first_key, kHalfTile);
  if (keys <= 0 || edges.HideAll(tile.queries, keys)) return kNothing;
  if (compares_ids) return kPartialByIds;
  const bool is_full = tile.queries == kQueryTile && keys == kHalfTile;
  return is_full && !edges.HideSome(kQueryTile, kHalfTile) ? kAll : kPartial;
}

class Producer {
  static constexpr int kTilesBetweenReports = 16;  // A block tells others where it is so often.

  struct Halves {
    Coverage first, second;
  };
  // The indices of a head's matrices.
  struct Indices {
    int bits, ranges, blocks;
  };

 public:
  INLINE Producer(const MainParams& params, Shared& shared)
      : params_(params), p_(params.p), shared_(shared), states_(shared), agreement_(shared) {}

  INLINE void Run() {
    const int count = Uniform(p_.queue->count);
    // Others may wait for an ordered item, so none is kept for a block that may not be running.
    const auto next = [&] {
      return agreement_.OnNextItem(p_.queue, /*dealt=*/kIsOrdered ? 0 : Workers());
    };
    for (int index = kIsOrdered ? next() : Worker(); index < count; index = next())
      kOwnsRows  ? LoadOwned(index)
      : kHasMask ? Load(p_.jobs.ordered[index])
                 : Load(p_.items[index]);
    states_.keys.WaitUntilEmpty();
    if (ElectSync()) {
      shared_.items[states_.keys.stage()].steps = -1;
      states_.keys.full().ArriveExpectTx(0);
    }
  }

 private:
  INLINE void Load(const WorkItem item) {
    const int tiles = Uniform(CeilDiv(item.queries, kQueryTile));
    if (tiles == 0) LoadKeys(item, 0);
    if (tiles > 0) PrefetchKeys(item);
    const int together = kIsOrdered && item.is_in_series ? 1 : p_.group;
    // Blocks drift apart on long items, until L2 no longer holds the queries between them. So such
    // an item starts where another block has got to.
    const bool joins = !kIsOrdered && item.joins_others;
    const auto front = [&] { return Uniform(__ldcg(&p_.queue->front)); };
    const int start = joins ? min(agreement_.On(front), tiles - 1) : item.start_tile;
    // The tiles wrap around, so each round of heads starts at the same one.
    for (int first = 0, tile = start; first < (kIsOrdered ? p_.group : 1); first += together) {
      for (int done = 0; done < tiles; ++done) {
        for (int member = first; member < first + together; ++member) {
          const TileBounds bounds = BoundsOf(item, tile);
          LoadQueries(item, tile, item.kv_head * p_.group + member,
                      {CoverageOf(bounds, 0, item.compares_ids),
                       CoverageOf(bounds, kHalfTile, item.compares_ids)},
                      {});
          // The keys come second, because the previous item holds on to its keys for longer than to
          // its queries.
          if (done == 0 && member == 0) LoadKeys(item, tiles * p_.group);
        }
        if (joins && tile % kTilesBetweenReports == 0) __stcg(&p_.queue->front, tile);
        tile += item.tile_step;
        tile = tile < 0 ? tiles - 1 : tile == tiles ? 0 : tile;
      }
    }
  }

  INLINE void Load(const Job job) {
    const Strip strip = p_.jobs.StripOf(job.index, 0);
    const WorkItem item = ItemOf(uint32_t(strip.head) / p_.group, strip.number, job.slot);
    const int shift = p_.mask.cell_shift - kStripShift, begin = job.begin << shift;
    const int last_tiles = CeilDiv(item.queries, kQueryTile);
    const int end = item.keys ? min(job.end << shift, last_tiles) : 0;
    // Jobs that drift apart, or must keep apart, meet in L2 only if they want few heads at a time.
    const bool is_narrow = 4 * int64_t{p_.jobs.queue->most_steps} < int64_t{last_tiles} * p_.group;
    const bool is_in_series = Uniform(p_.jobs.queue->is_sparse || (kIsOrdered && is_narrow));
    const int in_series = is_in_series ? p_.group : p_.jobs.in_series;
    const int at_each_step = is_in_series ? 1 : p_.jobs.at_each_step;
    const auto walk_of = [&](int member, int from) {
      return Walk(p_.mask, strip.head + member, strip.number, from, end);
    };
    int steps = 0;
#pragma unroll 1
    for (int member = 0; member < p_.jobs.in_series; ++member)
      steps += walk_of(member, begin).CountTiles() * p_.jobs.at_each_step;
    if (steps == 0) return LoadKeys(item, 0);
    PrefetchKeys(item);

    // For the same reason, they go in the orders that schedule.cuh gives to a band.
    const int tiles = CeilDiv<uint32_t>(steps, p_.group);
    const bool is_dense = 8 * tiles >= 7 * (end - begin);
    int start = begin, direction = 1;
    if (kIsOrdered) {
      start = end - 1, direction = -1;
    } else if (is_dense && end == last_tiles) {
      if (2 * job.steps >= p_.jobs.queue->most_steps) start = end - 1, direction = -1;
    } else if (is_dense || (2 * tiles <= end - begin &&
                            4 * walk_of(0, end - tiles).CountTiles() >= 3 * tiles)) {
      start = (end - 1) & ~0u << (31 - __clz(tiles));
    }
    start = Uniform(start), direction = Uniform(direction);
#pragma unroll 1
    for (int member = 0; member < in_series; ++member) {
      LoadWalk(item, walk_of(member, begin), start, direction, member, at_each_step, steps);
    }
  }

  // The lanes judge 32 tiles at a time. The item's keys go with its first step, which takes
  // `steps`.
  INLINE void LoadWalk(const WorkItem& item, const Walk& walk, int tile, int direction, int member,
                       int members, int& steps) {
    const int head = item.kv_head * p_.group + member;
    const Indices indices = IndicesOf(item.row * p_.heads() + head);
#pragma unroll 1
    for (int left = walk.CountTiles(); left > 0; tile += 32 * direction) {
      tile = Uniform(walk.From(tile, direction));
      const int own = tile + Lane() * direction;
      int judged = 0;
      if (walk.Holds(own)) {
        const TileBounds bounds = BoundsOf(item, own);
        judged = walk.CoverageOf(own, 0, CoverageOf(bounds, 0, false)) |
                 walk.CoverageOf(own, 1, CoverageOf(bounds, kHalfTile, false)) << 8;
      }
#pragma unroll 1
      for (uint32_t seen = __ballot_sync(~0u, judged); seen && left > 0; seen &= seen - 1, --left) {
        const int lane = __ffs(seen) - 1, both = __shfl_sync(~0u, judged, lane);
#pragma unroll 1
        for (int i = 0; i < members; ++i) {
          LoadQueries(item, tile + lane * direction, head + i,
                      {Coverage(both & 0xff), Coverage(both >> 8)}, indices);
          if (steps) LoadKeys(item, steps), steps = 0;
        }
      }
    }
  }

  // All the items of one key/value head, which is counted over all rows. Each lane judges one tile
  // of queries, and keeps a byte for each tile of keys.
  INLINE void LoadOwned(int kv_head) {
    constexpr int kStrips = kKeyTile / kStripTokens;
    const WorkItem first = ItemOf(kv_head, 0, -1);
    const int tiles = CeilDiv(first.queries, kQueryTile), head = kv_head * p_.group;
    const int items =
        max(CeilDiv<int>(p_.sequences.Get(first.row, 0, kKeySide).length, kKeyTile), 1);
    uint64_t judged = 0;
#pragma unroll 1
    for (int i = 0; i < items; ++i) {
      if (Lane() >= tiles) continue;
      const TileBounds bounds = BoundsOf(ItemOf(kv_head, i * kStrips, -1), Lane());
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Coverage own = CoverageOf(bounds, half * kHalfTile, false);
        if (kHasMask && own != kNothing)
          own = Walk(p_.mask, head, i * kStrips, 0, tiles).CoverageOf(Lane(), half, own);
        judged |= uint64_t(own) << (8 * i + 4 * half);
      }
    }
    const Indices indices = kHasMask ? IndicesOf(head) : Indices{};
#pragma unroll 1
    for (int i = 0; i < items; ++i) {
      const WorkItem item = ItemOf(kv_head, i * kStrips, -1);
      const bool is_blind = i == 0 && judged == 0 && Lane() < tiles;
      uint32_t seen = __ballot_sync(~0u, judged >> 8 * i & 0xff || is_blind);
      int steps = __popc(seen) * p_.group;
      steps ? PrefetchKeys(item) : LoadKeys(item, 0);
#pragma unroll 1
      while (seen) {
        // Back and forth, to start with what is still in L2.
        const int tile = i % 2 ? 31 - __clz(seen) : __ffs(seen) - 1;
        const uint64_t all = __shfl_sync(~0u, judged, tile), own = all >> 8 * i;
        seen ^= 1u << tile;
#pragma unroll 1
        for (int member = 0; member < p_.group; ++member) {
          LoadQueries(item, tile, item.kv_head * p_.group + member,
                      {Coverage(own & 15), Coverage(own >> 4 & 15)}, indices,
                      {uint16_t(tile * p_.group + member), own << 8 * i == all, own >> 8 == 0});
          if (steps) LoadKeys(item, steps), steps = 0;
        }
      }
    }
  }

  INLINE Indices IndicesOf(int head) const {
    const Mask& mask = p_.mask;
    return {mask.bits.IndexOf(head), mask.ranges.IndexOf(head), mask.blocks.IndexOf(head)};
  }

  // The item has all the queries of its row, and the keys from a strip on.
  INLINE WorkItem ItemOf(uint32_t kv_head, int strip, int slot) const {
    const Sequences& rows = p_.sequences;
    WorkItem item;
    item.row = kv_head / p_.kv_heads, item.kv_head = kv_head % p_.kv_heads;
    const int keys = rows.Get(item.row, 0, kKeySide).length;
    item.first_key = strip * kStripTokens;
    item.keys = min(max(keys - item.first_key, 0), kKeyTile);
    item.first_query = 0, item.queries = rows.Get(item.row, 0, kQuerySide).length;
    item.edges = rows.EdgesOf(item.row, item.queries, keys).From(0, item.first_key);
    item.slot = slot;
    return item;
  }

  INLINE static TileBounds BoundsOf(const WorkItem& item, int tile) {
    const int offset = tile * kQueryTile;
    return {item.edges.From(offset, 0), min(item.queries - offset, kQueryTile), item.keys};
  }

  // A lone stage is free only when the previous item ends, and all products then wait for it.
  INLINE void PrefetchKeys(const WorkItem& item) const {
    if (kStages.keys > 1 || !ElectSync()) return;
    const int first = item.row * p_.kv_len + item.first_key;
    PrefetchSlice<false>(params_.key, item.kv_head, first, item.keys);
    if (!kKeysAreValues) PrefetchSlice<true>(params_.value, item.kv_head, first, item.keys);
  }

  // Owned rows leave L2 to what their block reads again.
  template <bool kOfValue, typename To>
  INLINE static void LoadTile(const To& tile, const TensorMap& map, int head, int first, int count,
                              Mbarrier full, bool is_last_read) {
    if constexpr (kOwnsRows) {
      LoadSlice<kOfValue>(tile, map, head, first, count, full, CachePolicy(is_last_read));
    } else {
      LoadSlice<kOfValue>(tile, map, head, first, count, full);
    }
  }

  // Clipping keeps out what lies past a sequence, which may be NaN that no zero weight would hide.
  INLINE void LoadKeys(const WorkItem& item, int steps) {
    const int stage = states_.keys.stage();
    states_.keys.WaitUntilEmpty();
    if (ElectSync()) {
      shared_.items[stage] = {steps, item.row, item.kv_head, item.first_key, item.keys, item.slot};
      Mbarrier full = states_.keys.full();
      constexpr int kValueBytes = kKeysAreValues ? 0 : Tile<kKeyTile, kValueSize>::kBytes;
      const int kept_bytes = kHasKeptKeys * CeilDiv(item.keys, 8) * 16;
      full.ArriveExpectTx(steps ? shared_.key.kStageBytes + kValueBytes + kept_bytes : 0);
      if (steps) {
        if (kHasKeptKeys && (!kOwnsRows || kept_bytes)) {
          const Matrices<uint16_t>& kept = p_.score.kept_keys;
          const int head = p_.score.first_head + item.row * p_.heads() + item.kv_head * p_.group;
          BulkLoad(SharedAddress(shared_.kept_keys, stage),
                   kept.Line(kept.IndexOf(head), 0) + item.first_key, kept_bytes, full);
        }
        const int first = item.row * p_.kv_len + item.first_key;
        LoadTile<false>(shared_.key[stage], params_.key, item.kv_head, first, item.keys, full,
                        true);
        if (!kKeysAreValues)
          LoadTile<true>(shared_.Values(stage), params_.value, item.kv_head, first, item.keys, full,
                         true);
      }
    }
    states_.keys.Advance();
  }

  INLINE void LoadQueries(const WorkItem& item, int tile, int head, const Halves& halves,
                          const Indices& indices, Visit visit = {}) {
    const int stage = states_.queries.stage(), token = item.first_query + tile * kQueryTile;
    const int first = item.row * p_.q_len + token;
    const TileBounds bounds = BoundsOf(item, tile);
    const auto asks = [](Coverage half) { return half == kPartialByMask || half == kOnlyByMask; };
    const bool asks_mask = kHasMask && (asks(halves.first) || asks(halves.second));
    const bool has_bits = asks_mask && p_.mask.bits.data;
    Mbarrier full = states_.queries.full();
    states_.queries.WaitUntilEmpty();
    if (ElectSync()) {
      states_.step() = {bounds, {halves.first, halves.second}, first, head};
#if STORES_DBIAS || OWNS_ROWS
      states_.step().row = item.row, states_.step().first_key = item.first_key;
#endif
#if OWNS_ROWS
      states_.step().visit = visit;
#endif
      if (asks_mask)
        shared_.masked_steps[stage].place = {token, item.first_key, indices.ranges, indices.blocks};
      // The columns of absent queries get stale offsets, and are masked.
      full.ArriveExpectTx(shared_.query.kStageBytes + !kIsSliced * shared_.dout.kStageBytes +
                          bounds.queries * (sizeof(Offsets) + kHasDropout * sizeof(DropRecord)) +
                          has_bits * sizeof(MaskedStep::bits) +
                          BiasTile::kPanels * (kBiasHasLines ? kQueryTile : 1) * kRowBytes);
      const int64_t place = p_.PlaceOfQuery(head, first);
      BulkLoad(SharedAddress(shared_.offsets, stage), p_.offsets + place,
               bounds.queries * sizeof(Offsets), full);
      if (kHasDropout) {
        BulkLoad(SharedAddress(shared_.drop_records, stage), p_.drop_records + place,
                 bounds.queries * sizeof(DropRecord), full);
      }
      if (!kIsLinear) BulkPrefetch(p_.lses + (place & ~3), kQueryTile * sizeof(float));
      LoadTile<false>(shared_.query[stage], params_.query, head, first, bounds.queries, full,
                      visit.is_last);
      if (!kIsSliced)
        LoadTile<true>(shared_.dout[stage], params_.dout, head, first, bounds.queries, full,
                       visit.is_last);
      if (has_bits) {
        TmaLoadMatrix(SharedAddress(shared_.masked_steps, stage), params_.bits, item.first_key,
                      p_.mask.bits.lines > 1 ? token / kQueriesPerWord : 0, indices.bits, full);
      }
    }
#ifdef SCORE_MOD
    PrefetchTerms<kByQuery, kQueryTile, kKeyTile>(
        true, {p_.score.mod, p_.first_row + item.row, head}, token, item.first_key,
        SharedAddress(shared_.prefetched));
#endif
    if (kHasBias) LoadBias(item, token, head, full);
    if (kIsSliced) LoadDOut(head, first, bounds.queries);
    states_.queries.Advance(), ++states_.steps;
  }

  INLINE void LoadDOut(int head, int first, int queries) {
    Mbarrier full = states_.douts.full();
    states_.douts.WaitUntilEmpty();
    if (ElectSync()) {
      full.ArriveExpectTx(shared_.dout.kStageBytes);
      LoadSlice<true>(shared_.dout[states_.douts.stage()], params_.dout, head, first, queries,
                      full);
    }
    states_.douts.Advance();
  }

  INLINE void LoadBias(const WorkItem& item, int token, int head, Mbarrier full) {
#ifdef BIAS
    const int matrix = p_.score.bias.IndexOf(p_.score.first_head + item.row * p_.heads() + head);
    states_.bias.WaitUntilEmpty();
    if (ElectSync()) {
#pragma unroll
      for (int i = 0; i < BiasTile::kPanels; ++i) {
        TmaLoadMatrix(shared_.bias[states_.bias.stage()].RowAddress(0, i), params_.bias,
                      item.first_key * (kBytesOf<Bias> / 2) + i * kPanelWidth,
                      kBiasHasLines ? token : 0, matrix, full);
      }
    }
    states_.bias.Advance();
#endif
  }

  const MainParams& params_;
  const Params& p_;
  Shared& shared_;
  PipelineStates states_;
  Agreement agreement_;
};

}  // namespace jax_fattn::hopper::backward
