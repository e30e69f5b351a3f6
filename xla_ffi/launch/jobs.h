// The host's part in the queue of a masked call.
#pragma once

#include "xla_ffi/kernels/sm90/schedule/params.h"
#include "xla_ffi/runtime/arena.h"
#include "xla_ffi/runtime/compiler.h"
#include "xla_ffi/runtime/device.h"

namespace jax_fattn::hopper {

inline Variant JobsVariant() {
  return {"xla_ffi/kernels/sm90/schedule/kernels.cu",
          "sm_90a",
          {},
          {"hopper_jobs_survey", "hopper_jobs_order"}};
}

inline void LayOut(Jobs& jobs, Arena& arena) {
  jobs.queue = arena.Take<JobQueue>(1);
  jobs.surveyed = arena.Take<Job>(jobs.Count());
  jobs.ordered = arena.Take<Job>(jobs.Count() + jobs.most_slots);
  jobs.ranks = arena.Take<JobRank>(jobs.Count());
  jobs.splits = arena.Take<JobSplit>(jobs.most_slots);
}

// The next kernel may start early.
void FillQueues(const Mask& mask, const JobLists& lists, Stream stream);

}  // namespace jax_fattn::hopper
