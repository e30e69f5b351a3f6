#include "xla_ffi/launch/jobs.h"

#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn::hopper {

void FillQueues(const Mask& mask, const JobLists& lists, Stream stream) {
  const Module kernels(JobsVariant(), stream);
  const JobParams p{mask, lists, DeviceMultiprocessors()};
  int64_t jobs = 0;
  for (int way = 0; way < lists.count; ++way) jobs += lists.ways[way].Count();
  kernels.Launch("hopper_jobs_survey", CeilDiv<int64_t>(jobs, kSurveyThreads / 32), kSurveyThreads,
                 0, &p);
  kernels.Launch("hopper_jobs_order", lists.count, kOrderThreads, 0, &p, Start::kEarly);
}

}  // namespace jax_fattn::hopper
