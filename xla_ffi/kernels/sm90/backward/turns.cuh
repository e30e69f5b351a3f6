// The three warps that fix the order in which items add to each tile of dquery, and so its bits.
//
// A head's tiles of keys add in ascending order, which is also their order in the queue. So a step
// only waits for items that were taken before its own, by blocks that are running. The earliest
// unfinished item waits for none, and is the oldest in its block, whose roles all work in order.
// Hence it ends, however few blocks are resident.
#ifndef XLA_FFI_KERNELS_SM90_BACKWARD_TURNS_CUH_
#define XLA_FFI_KERNELS_SM90_BACKWARD_TURNS_CUH_

#include "xla_ffi/kernels/sm90/backward/schedule.cuh"
#include "xla_ffi/kernels/sm90/backward/shared.cuh"

namespace jax_fattn::hopper {

// Tells the warps that make dquery when a step may add.
INLINE void AwaitTurns(const Params& p, Shared& shared) {
  Cursors at(shared);
  const auto announce = [&](int64_t place) {
    at.turns.WaitUntilEmpty();
    if (Lane() == 0) shared.turn_places[at.turns.slot()] = place;
    at.turns.full().ArriveAsWarp();
    at.turns.Advance();
  };
  while (true) {
    at.keys.WaitUntilFull();
    const ItemHeader item = ReadAsWarp(shared.items[at.keys.slot()]);
    if (item.steps < 0) return announce(-1), announce(-1);  // To both that pass turns on.
    at.keys.Release();
    const int tile = NumberOfTile<kKeyTile>(p, item.row, item.first_key);
    for (int left = item.steps; left > 0; --left) {
      at.queries.WaitUntilFull();
      const int token = ReadAsWarp(at.step().first_query), head = ReadAsWarp(at.step().head);
      int turn = TurnInBand<kKeyTile>(tile, ReadAsWarp(at.step().edges.lowest));
      at.queries.Release(), ++at.steps;
      if constexpr (kHasMask) {
        const int32_t* cells = p.turns.Line(p.turns.IndexOf(item.row * p.heads() + head), tile);
        turn = __ldg(cells + ((token - item.row * p.q_len) >> p.mask.cell_shift));
      }
      const int64_t place = p.PlaceOfQuery(head, token);
      while (turn > 0 && Acquire(p.additions + place) < turn) continue;
      announce(place);
    }
  }
}

// Counts every other step's additions once they have landed, which can take longer than a step.
INLINE void PassTurns(const Params& p, Shared& shared, bool takes_odd_steps) {
  static_assert(kTurnSlots % 2 == 0);
  Cursors at(shared);
  for (bool skips = takes_odd_steps;; skips = true) {
    if (skips) at.turns.Advance(), at.added.Advance();
    at.turns.WaitUntilFull();
    const int64_t place = ReadAsWarp(shared.turn_places[at.turns.slot()]);
    if (place < 0) return;
    at.added.WaitUntilFull();
    at.turns.Release(), at.added.Advance();
    if (Lane() == 0) Increment(p.additions + place);
  }
}

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_KERNELS_SM90_BACKWARD_TURNS_CUH_
