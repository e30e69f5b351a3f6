// Who sits where in a tile. A tile has as many seats for queries as for keys, and tiny units share
// one. A lane serves two seats of each kind, eight apart: it copies their vectors, and makes their
// results.
#pragma once

#include "xla_ffi/kernels/sm80/products.cuh"

namespace jax_fattn::portable {

static_assert(kHeldTokens == kTile && kSlabs == 1);
inline constexpr int kEveryUnit = -1;
inline constexpr bool kSharesTile = kTile == kChunkTokens;  // A larger one has one unit.

INLINE int SeatOfLane(int second) { return Warp() * kSlabTokens + RowInWarp(second); }

// Whether a lane's eight neighbouring keys are of several units.
INLINE bool HasNarrowUnits(const Params& p) {
  return kSharesTile && 1 << p.seating.shift < kLaneColumns;
}

// One step of one round of a block.
struct Sitting {
  int tile, round, step;
  int only;  // This unit of the tile has it to itself, unless it is kEveryUnit.
};

// The unit that has a lane's seat.
struct Unit {
  INLINE Unit(const Params& p, const Sitting& at, int second) {
    const Seating& seating = p.seating;
    const int in_tile = kSharesTile ? SeatOfLane(second) >> seating.shift : 0;
    first_seat = in_tile << seating.shift;
    const int stream = kSharesTile ? at.tile * (kTile >> seating.shift) + in_tile : at.tile;
    is_in_stream = is_taken =
        !kSharesTile || (stream < seating.streams && (at.only == kEveryUnit || at.only == in_tile));
    first_head = stream * p.group.value;
    if constexpr (kPass == kShortBackward && IS_SET(STORES_DBIAS)) {
      const int matrix = seating.matrices.Remainder(stream) * p.group.value;
      split = seating.matrices.Quotient(stream), first_dbias_head = p.sharing.HeadOf(matrix, 0);
      const int sharer = at.round * p.splits.value + split;
      first_head = p.sharing.HeadOf(matrix, sharer), is_taken &= sharer < p.sharing.members;
    }
    if (!is_taken) first_head = 0;
    row = p.heads.Quotient(first_head), queries = p.q_len, keys = p.kv_len;
    first_seen = {-kFar, keys};
    if (p.sees_all) return;
    queries = p.sequences.Get(row, 0, kQuerySide).length;
    keys = p.sequences.Get(row, 0, kKeySide).length;
    first_seen = p.sequences.EdgesOf(row, queries, keys).KeysOf(0);
  }

  int first_seat;
  bool is_in_stream, is_taken;  // It exists in some round, and in this one.
  int row, first_head;          // The head is counted over all rows.
  int queries, keys;
  Range first_seen;  // The band of its first query.
  int split, first_dbias_head;
};

struct Seat {
  INLINE Seat(const Params& p, const Sitting& at, const Unit& unit, int second)
      : number(SeatOfLane(second)), first_key_seat(unit.first_seat), row(unit.row) {
    const int key = number - first_key_seat, vector = at.step * kTile + key;
    const int member = p.by_q_len.Quotient(vector);
    token = vector - member * p.q_len;
    is_vector = unit.is_in_stream && member < p.group.value;
    if constexpr (kPass == kShortBackward && IS_SET(STORES_DBIAS))
      dbias_head = unit.first_dbias_head + member, dbias_line = unit.split * p.q_len + token;
    has_query = unit.is_taken && is_vector, has_key = unit.is_taken && key < p.kv_len;
    head = unit.first_head + (has_query ? member : 0);
    query_vector = (row * (p.q_len - 1) + token) * p.heads.value + head;
    key_vector = (row * (p.kv_len - 1) + key) * p.kv_heads + p.group.Quotient(unit.first_head);

    const auto [begin, end] = unit.first_seen;
    is_query_live = has_query && token < unit.queries;
    is_key_live = has_key && key >= begin && key < min(end + unit.queries - 1, unit.keys);
    seen = is_query_live ? Range{max(begin + token, 0), min(end + token, unit.keys)} : Range{0, 0};
    position = token + p.score.Shift({0, unit.queries}, {0, unit.keys});
  }

  INLINE int64_t scalar(const Params& p) const { return int64_t{head} * p.q_len + token; }

  int number, first_key_seat;
  int row, head, token;  // The head is counted over all rows.
  int position;          // The query's, among the keys.
  Range seen;            // These keys, going by the lengths and the band.
  uint32_t query_vector, key_vector;
  int dbias_head, dbias_line;
  bool is_vector;                   // The seat has a query in some round.
  bool has_query, has_key;          // The arrays have them.
  bool is_query_live, is_key_live;  // Else they may be NaN: padding, or outside the band.
};

struct LaneSeats {
  INLINE LaneSeats(const Params& p, const Sitting& at) : LaneSeats(p, at, {p, at, 0}) {}
  INLINE LaneSeats(const Params& p, const Sitting& at, const Unit& first)
      : both{{p, at, first, 0}, {p, at, kSharesTile ? Unit(p, at, 1) : first, 1}} {}

  const Seat both[2];
};

template <int kSize, typename Byte>
INLINE Byte* VectorAt(Byte* all, uint32_t vector) {
  return all + uint64_t{vector} * (kSize * kBytesOf<Element>);
}

// Four lanes copy a vector to a line of shared memory, or write zeros there.
template <int kSize>
INLINE void CopyVector(const Vectors<kSize, false>& to, int line, const char* all, uint32_t vector,
                       bool is_live) {
  constexpr int kWords = kSize * kBytesOf<Element> / 16,
                kFilled = 2 * Vectors<kSize, false>::kSteps;
  const int own = Lane() % 4;
#pragma unroll
  for (int word = 0; word < kFilled; word += 4) {
    if (word + 4 > kFilled && word + own >= kFilled) break;
    CpAsyncIf<16>(is_live && (word + 4 <= kWords || word + own < kWords),
                  to.RowAddress(line) + 16 * (word + own),
                  VectorAt<kSize>(all, vector) + 16 * (word + own));
  }
}

INLINE void CopyKeys(const Params& p, const Seat& seat, const Pair<false>& to) {
  const int line = LineOf<kAsColumns>(seat.number);
  CopyVector(to.head, line, p.key, seat.key_vector, seat.is_key_live);
  CopyVector(to.value, line, p.value, seat.key_vector, seat.is_key_live);
}

template <int kSize>
INLINE Held<kSize> Hold(const Vectors<kSize, false>& all) {
  Held<kSize> held;
  held.Take(Vectors<kSize, true>(all.RowAddress(0)));
  return held;
}

// NaN or infinity in one unit's vectors reaches its neighbours' sums, since zero times either is
// NaN. So if `work(only)` finds NaN in a shared tile, each unit has the tile again, alone.
template <typename Work>
INLINE void KeepUnitsApart(const Params& p, const Work& work) {
  const int units = kSharesTile ? kTile >> p.seating.shift : 1;
#pragma unroll 1
  for (int only = kEveryUnit; only < units; ++only) {
    const bool has_nan = work(only);
    if (units == 1) return;
    if (!__syncthreads_or(has_nan) && only == kEveryUnit) return;
  }
}

}  // namespace jax_fattn::portable
