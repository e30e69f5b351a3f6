// The three warps that fix the order in which items add to each tile of dquery, and so its bits.
//
// A head's tiles of keys add in ascending order, which is also their order in the queue. So a step
// only waits for items that were taken before its own, by blocks that are running. The earliest
// unfinished item waits for none, and is the oldest in its block, whose roles all work in order.
// Hence it ends, however few blocks are resident.
#pragma once

#include "xla_ffi/kernels/sm90/backward/schedule.cuh"
#include "xla_ffi/kernels/sm90/backward/shared.cuh"

namespace jax_fattn::hopper::backward {

// Tells the warps that make dquery when a step may add.
INLINE void AwaitTickets(const Params& p, Shared& shared) {
  PipelineStates states(shared);
  const auto announce = [&](int64_t place) {
    states.tickets.WaitUntilEmpty();
    if (Lane() == 0) shared.ticket_places[states.tickets.stage()] = place;
    states.tickets.full().ArriveAsWarp();
    states.tickets.Advance();
  };
  while (true) {
    states.keys.WaitUntilFull();
    const ItemHeader item = ReadAsWarp(shared.items[states.keys.stage()]);
    if (item.steps < 0)
      return announce(-1), announce(-1);  // The end goes to both that pass tickets on.
    states.keys.Release();
    const int tile = NumberOfTile<kKeyTile>(p, item.row, item.first_key);
    for (int left = item.steps; left > 0; --left) {
      states.queries.WaitUntilFull();
      const int token = ReadAsWarp(states.step().first_query),
                head = ReadAsWarp(states.step().head);
      int ticket = TicketInBand<kKeyTile>(tile, ReadAsWarp(states.step().bounds.edges.lowest));
      states.queries.Release(), ++states.steps;
      if constexpr (kHasMask) {
        const int32_t* cells = p.tickets.Line(p.tickets.IndexOf(item.row * p.heads() + head), tile);
        ticket = __ldg(cells + ((token - item.row * p.q_len) >> p.mask.cell_shift));
      }
      const int64_t place = p.PlaceOfQuery(head, token);
      while (ticket > 0 && Acquire(p.additions + place) < ticket * kSlices.count()) continue;
      announce(place);
    }
  }
}

// Counts every other step's additions once they have landed, which can take longer than a step.
INLINE void PassTickets(const Params& p, Shared& shared, bool takes_odd_steps) {
  static_assert(kTicketStages % 2 == 0);
  PipelineStates states(shared);
  for (bool skips = takes_odd_steps;; skips = true) {
    if (skips) states.tickets.Advance(), states.added.Advance();
    states.tickets.WaitUntilFull();
    const int64_t place = ReadAsWarp(shared.ticket_places[states.tickets.stage()]);
    if (place < 0) return;
    states.added.WaitUntilFull();
    states.tickets.Release(), states.added.Advance();
    if (Lane() == 0) Increment(p.additions + place);
  }
}

}  // namespace jax_fattn::hopper::backward
