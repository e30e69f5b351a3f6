// The warp that takes items from the queue and loads their tiles, running ahead of the others.
#ifndef XLA_FFI_KERNELS_SM90_BACKWARD_LOADER_CUH_
#define XLA_FFI_KERNELS_SM90_BACKWARD_LOADER_CUH_

#include "xla_ffi/kernels/common/queue.cuh"
#include "xla_ffi/kernels/sm90/backward/walk.cuh"

namespace jax_fattn::hopper {

INLINE Coverage CoverageOf(const Edges& edges, int first_key, bool compares_ids) {
  const int last_key = min(first_key + kHalfTile, edges.keys) - 1;
  const int least = first_key - (edges.queries - 1);
  if (last_key < first_key || last_key < edges.lowest || least > edges.highest) return kNothing;
  if (compares_ids) return kPartByIds;
  const bool is_full = edges.queries == kQueryTile && edges.keys >= first_key + kHalfTile;
  return is_full && least >= edges.lowest && last_key <= edges.highest ? kAll : kPart;
}

template <int kHeadSize>
class Loader {
  using Memory = Shared<kHeadSize>;
  struct Halves {
    Coverage first, second;
  };
  // The indices of a head's matrices.
  struct Indices {
    int bits, ranges, blocks;
  };

 public:
  INLINE Loader(const MainParams& params, Memory& shared)
      : params_(params), p_(params.p), shared_(shared), at_(shared) {}

  INLINE void Run() {
    const int count = Uniform(p_.queue->count);
    for (int index = blockIdx.x; index < count; index = TakeIndex(p_.queue))
      kHasMask ? Load(p_.jobs.ordered[index]) : Load(p_.items[index]);
    at_.keys.WaitUntilEmpty();
    if (IsElectedLane()) {
      shared_.items[at_.keys.slot()].steps = -1;
      at_.keys.full().ArriveExpecting(0);
    }
  }

 private:
  INLINE void Load(const WorkItem item) {
    const int tiles = Uniform(CeilDiv(item.queries, kQueryTile));
    if (tiles == 0) LoadKeys(item, 0);
    for (int done = 0, tile = item.start_tile; done < tiles; ++done) {
      for (int member = 0; member < p_.group; ++member) {
        const Edges edges = EdgesOf(item, tile);
        LoadQueries(item, tile, item.kv_head * p_.group + member,
                    {CoverageOf(edges, 0, item.compares_ids),
                     CoverageOf(edges, kHalfTile, item.compares_ids)},
                    {});
        // Second, because the previous item holds on to its keys for longer than to its queries.
        if (done == 0 && member == 0) LoadKeys(item, tiles * p_.group);
      }
      tile += item.tile_step;
      tile = tile < 0 ? tiles - 1 : tile == tiles ? 0 : tile;
    }
  }

  INLINE void Load(const Job job) {
    const Strip strip = p_.jobs.StripOf(job.index, 0);
    const WorkItem item = ItemOf(job, strip);
    const int shift = p_.mask.cell_shift - kStripShift, begin = job.begin << shift;
    const int last_tiles = CeilDiv(item.queries, kQueryTile);
    const int end = item.keys ? min(job.end << shift, last_tiles) : 0;
    // A sparse mask's jobs meet in L2 only if they want few heads' queries at a time.
    const bool is_sparse = Uniform(p_.jobs.queue->is_sparse);
    const int in_series = is_sparse ? p_.group : p_.jobs.in_series;
    const int at_each_step = is_sparse ? 1 : p_.jobs.at_each_step;
    const auto walk_of = [&](int member, int from) {
      return Walk(p_.mask, strip.head + member, strip.number, from, end);
    };
    int steps = 0;
#pragma unroll 1
    for (int member = 0; member < p_.jobs.in_series; ++member)
      steps += walk_of(member, begin).CountTiles() * p_.jobs.at_each_step;
    if (steps == 0) return LoadKeys(item, 0);

    // For the same reason, they go in the orders that schedule.cuh gives to a band.
    const int tiles = CeilDiv<uint32_t>(steps, p_.group);
    const bool is_dense = 8 * tiles >= 7 * (end - begin);
    int start = begin, direction = 1;
    if (is_dense && end == last_tiles) {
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
    const int of_all = item.row * p_.kv_heads * p_.group + head;
    const Mask& mask = p_.mask;
    const Indices indices{mask.bits.IndexOf(of_all), mask.ranges.IndexOf(of_all),
                          mask.blocks.IndexOf(of_all)};
#pragma unroll 1
    for (int left = walk.CountTiles(); left > 0; tile += 32 * direction) {
      tile = Uniform(walk.From(tile, direction));
      const int own = tile + Lane() * direction;
      int judged = 0;
      if (walk.Holds(own)) {
        const Edges edges = EdgesOf(item, own);
        judged = walk.CoverageOf(own, 0, CoverageOf(edges, 0, false)) |
                 walk.CoverageOf(own, 1, CoverageOf(edges, kHalfTile, false)) << 8;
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

  // With all the queries of its row.
  INLINE WorkItem ItemOf(const Job& job, const Strip& strip) const {
    const Sequences& rows = p_.sequences;
    const uint32_t kv_head = uint32_t(strip.head) / p_.group;
    WorkItem item;
    item.row = kv_head / p_.kv_heads, item.kv_head = kv_head % p_.kv_heads;
    const int keys = rows.Get(item.row, 0, kKeySide).length;
    item.first_key = strip.number * kStripTokens;
    item.keys = min(max(keys - item.first_key, 0), kKeyTile);
    item.first_query = 0, item.queries = rows.Get(item.row, 0, kQuerySide).length;
    const int diagonal = item.first_key - (rows.bottom_right ? keys - item.queries : 0);
    const Band band = rows.BandOf(item.row);
    item.lowest = Clamp(-diagonal - band.left, -kFar, kFar);
    item.highest = Clamp(-diagonal + band.right, -kFar, kFar);
    item.partial = job.partial;
    return item;
  }

  INLINE static Edges EdgesOf(const WorkItem& item, int tile) {
    const int offset = tile * kQueryTile;
    return {item.lowest + offset, item.highest + offset, min(item.queries - offset, kQueryTile),
            item.keys};
  }

  INLINE void LoadKeys(const WorkItem& item, int steps) {
    const int slot = at_.keys.slot();
    at_.keys.WaitUntilEmpty();
    if (IsElectedLane()) {
      shared_.items[slot] = {steps,          item.row,  item.kv_head,
                             item.first_key, item.keys, item.partial};
      at_.keys.full().ArriveExpecting(steps ? 2 * shared_.key.kSlotBytes : 0);
      if (steps) {
        shared_.key[slot].Load(params_.key, item.kv_head, item.first_key, item.row,
                               at_.keys.full());
        shared_.value[slot].Load(params_.value, item.kv_head, item.first_key, item.row,
                                 at_.keys.full());
      }
    }
    at_.keys.Advance();
  }

  INLINE void LoadQueries(const WorkItem& item, int tile, int head, const Halves& halves,
                          const Indices& indices) {
    const int slot = at_.queries.slot(), token = item.first_query + tile * kQueryTile;
    const int head_of_all = item.row * p_.kv_heads * p_.group + head;
    const Edges edges = EdgesOf(item, tile);
    const auto asks = [](Coverage half) { return half == kPartByMask || half == kOnlyByMask; };
    const bool asks_mask = kHasMask && (asks(halves.first) || asks(halves.second));
    const bool has_bits = asks_mask && p_.mask.bits.data;
    Barrier full = at_.queries.full();
    at_.queries.WaitUntilEmpty();
    if (IsElectedLane()) {
      shared_.steps[slot] = {
          edges, {halves.first, halves.second}, item.row * p_.q_len + token, head};
      if (asks_mask)
        shared_.masked_steps[slot].place = {token, item.first_key, indices.ranges, indices.blocks};
      // The columns of absent queries get stale offsets, and are masked.
      full.ArriveExpecting(2 * shared_.query.kSlotBytes + edges.queries * sizeof(Offsets) +
                           has_bits * sizeof(MaskedStep::bits));
      LoadBytes(SharedAddress(shared_.offsets, slot),
                p_.offsets + int64_t{head_of_all} * p_.q_len + token,
                edges.queries * sizeof(Offsets), full);
      shared_.query[slot].Load(params_.query, head, token, item.row, full);
      shared_.dout[slot].Load(params_.dout, head, token, item.row, full);
      if (has_bits) {
        LoadBits(SharedAddress(shared_.masked_steps, slot), params_.bits, item.first_key,
                 p_.mask.bits.lines > 1 ? token / kQueriesPerWord : 0, indices.bits, full);
      }
    }
    at_.queries.Advance();
  }

  const MainParams& params_;
  const Params& p_;
  Memory& shared_;
  Cursors<kHeadSize> at_;
};

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_KERNELS_SM90_BACKWARD_LOADER_CUH_
