// The host's part in listing the work of a masked or packed call.
#pragma once

#include "xla_ffi/kernels/sm90/schedule/params.h"
#include "xla_ffi/launch/problem.h"
#include "xla_ffi/runtime/arena.h"
#include "xla_ffi/runtime/compiler.h"
#include "xla_ffi/runtime/device.h"

namespace jax_fattn::hopper {

inline Variant ScheduleVariant() {
  return {"xla_ffi/kernels/sm90/schedule/kernels.cu",
          "sm_90a",
          {},
          {"hopper_jobs_survey", "hopper_jobs_order", "hopper_ids_spans"}};
}

inline void LayOut(Jobs& jobs, Arena& arena) {
  jobs.queue = arena.Take<JobQueue>(1);
  jobs.surveyed = arena.Take<Job>(jobs.Count());
  jobs.ordered = arena.Take<Job>(jobs.Count() + jobs.most_slots);
  jobs.ranks = arena.Take<JobRank>(jobs.Count());
  jobs.splits = arena.Take<JobSplit>(jobs.most_slots);
}

// The next kernel may start early.
void FillQueues(const Mask& mask, const JobLists& lists, int workers, Stream stream);

// Gives `p` room for so many spans in each row.
inline void LayOut(SpanParams& p, int64_t rows, int64_t tokens, int64_t spans, Arena& arena) {
  p.capacity = spans;
  p.spans = arena.Take<int32_t>(rows * spans * 4);
  p.seen = arena.Take<int32_t>(rows * tokens * 2);
  p.is_mixed = arena.Take<int32_t>(rows * spans);
}

// Gives the rows' sequences cut into spans by their ids, in the room that `p` has.
Sequences CutIntoRuns(const Problem& problem, SpanParams p, Stream stream);

}  // namespace jax_fattn::hopper
