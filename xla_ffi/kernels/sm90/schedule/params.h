// The queue of a masked call, in either direction. A job is a few strips of one key/value head, and
// the cells that any of them sees.
#pragma once

#include "xla_ffi/kernels/attention/mask.h"
#include "xla_ffi/kernels/attention/score.h"
#include "xla_ffi/kernels/common/queue.h"

namespace jax_fattn::hopper {

inline constexpr int kSurveyThreads = 256, kOrderThreads = 1024, kSpanThreads = 1024;

struct alignas(16) Job {
  int32_t index;        // It is counted over rows and key/value heads.
  uint16_t begin, end;  // These count cells.
  int32_t steps;        // An estimate.
  int32_t slot;         // The slot in which a split job puts its results. Negative for a whole one.
};

// Says whose results a slot holds. The splits of a job have consecutive slots.
struct JobSplit {
  int32_t index, split, splits;
};

struct alignas(8) JobRank {
  int32_t rank, place;  // The second is within the first.
};

struct JobQueue {
  WorkQueue work;
  int32_t most_steps;  // Of a job, before it is split.
  float time;          // The time of them all, on all workers.
  int32_t is_sparse;   // Many empty cells lie between their others.
};

struct Strip {
  int32_t head;  // It is counted over all rows.
  int32_t number;
  bool exists;
};

// One way to cut a call into jobs.
struct Jobs {
  int32_t heads, group;  // Key/value heads over all rows, and query heads of each.
  int32_t strips;        // So many are in a row.
  int32_t width;         // Strips in a job.
  // One of these is the group, and the others are 1. Its heads take turns among the strips, or have
  // jobs of their own, or are walked one after another, or all at each step.
  int32_t interleaved = 1, apart = 1, in_series = 1, at_each_step = 1;
  int32_t step_tokens;
  int32_t least_steps, most_slots;  // These two limit splitting.
  int32_t section = 1;              // The count of heads whose jobs run together.
  float lead = 2;  // A job starts at least this many times its length before the end.
  float step_time = 1;
  int32_t by_rows = 0;       // How many there are, if the heads go as HeadByRows says.
  bool keeps_order = false;  // A head's jobs stay in the order of their strips.

  JobQueue* queue;
  Job *surveyed, *ordered;
  JobRank* ranks;
  JobSplit* splits;

  int PerMember() const { return CeilDiv<uint32_t>(strips * interleaved, width); }
  int PerHead() const { return PerMember() * apart; }
  int Count() const { return heads * PerHead(); }

  Strip StripOf(uint32_t index, uint32_t position) const {
    const uint32_t per_member = PerMember(), member = index / per_member;
    const uint32_t unit = (index - member * per_member) * width + position;
    const bool exists = position < uint32_t(width) && unit < uint32_t(strips * interleaved);
    const uint32_t own = exists ? unit : unit - position;
    uint32_t head = apart > 1 ? member : member * group;
    if (by_rows) head = HeadByRows(head / group, by_rows, heads / by_rows) * group + head % group;
    return {int(head + own % interleaved), int(own / interleaved), exists};
  }
};

// A forward may come with two ways, of which the faster runs.
struct JobLists {
  Jobs ways[2];
  int32_t count;

  int Fastest() const { return count > 1 && ways[1].queue->time < ways[0].queue->time; }
};

// These parameters are to cut rows with ids into spans.
struct SpanParams {
  Sequences rows;  // These come with the lengths.
  RowValues ids;
  int32_t capacity;
  int32_t* spans;     // [row, capacity, 4]
  int32_t* is_mixed;  // [row, capacity]
  int32_t* seen;      // [row, 2 tokens], as scratch.
};

struct JobParams {
  Mask mask;
  JobLists lists;
  int32_t workers;
};

}  // namespace jax_fattn::hopper
