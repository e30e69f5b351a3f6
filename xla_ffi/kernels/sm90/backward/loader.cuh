// The warp that takes items from the queue and loads their tiles, running ahead of the others.
#ifndef XLA_FFI_KERNELS_SM90_BACKWARD_LOADER_CUH_
#define XLA_FFI_KERNELS_SM90_BACKWARD_LOADER_CUH_

#include "xla_ffi/kernels/common/queue.cuh"
#include "xla_ffi/kernels/sm90/backward/shared.cuh"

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

 public:
  INLINE Loader(const MainParams& params, Memory& shared)
      : params_(params), p_(params.p), shared_(shared), at_(shared) {}

  INLINE void Run() {
    const int count = Uniform(p_.queue->count);
    for (int index = blockIdx.x; index < count; index = TakeIndex(p_.queue)) Load(p_.items[index]);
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
        LoadQueries(item, tile * kQueryTile, item.kv_head * p_.group + member);
        // Second, because the previous item holds on to its keys for longer than to its queries.
        if (done == 0 && member == 0) LoadKeys(item, tiles * p_.group);
      }
      tile += item.tile_step;
      tile = tile < 0 ? tiles - 1 : tile == tiles ? 0 : tile;
    }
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

  INLINE void LoadQueries(const WorkItem& item, int offset, int head) {
    const int slot = at_.queries.slot(), token = item.first_query + offset;
    const int queries = min(item.queries - offset, kQueryTile);
    const int64_t head_start = int64_t{item.row * p_.kv_heads * p_.group + head} * p_.q_len;
    Barrier full = at_.queries.full();
    at_.queries.WaitUntilEmpty();
    if (IsElectedLane()) {
      const Edges edges{item.lowest + offset, item.highest + offset, queries, item.keys};
      Step& step = shared_.steps[slot];
      step.edges = edges;
      step.coverage[0] = CoverageOf(edges, 0, item.compares_ids);
      step.coverage[1] = CoverageOf(edges, kHalfTile, item.compares_ids);
      step.first_query = item.row * p_.q_len + token, step.head = head;
      // The columns of absent queries get stale offsets, and are masked.
      full.ArriveExpecting(2 * shared_.query.kSlotBytes + queries * sizeof(Offsets));
      LoadBytes(SharedAddress(shared_.offsets, slot), p_.offsets + head_start + token,
                queries * sizeof(Offsets), full);
      shared_.query[slot].Load(params_.query, head, token, item.row, full);
      shared_.dout[slot].Load(params_.dout, head, token, item.row, full);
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
