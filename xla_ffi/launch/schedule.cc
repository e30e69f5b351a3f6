#include "xla_ffi/launch/schedule.h"

#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn::hopper {

void FillQueues(const Mask& mask, const JobLists& lists, int workers, Stream stream) {
  const Module kernels(ScheduleVariant(), stream);
  const JobParams p{mask, lists, workers};
  int64_t jobs = 0;
  for (int way = 0; way < lists.count; ++way) jobs += lists.ways[way].Count();
  kernels.Launch("hopper_jobs_survey", CeilDiv<int64_t>(jobs, kSurveyThreads / 32), kSurveyThreads,
                 0, &p);
  kernels.Launch("hopper_jobs_order", lists.count, kOrderThreads, 0, &p, Start::kEarly);
}

Sequences CutIntoRuns(const Problem& problem, SpanParams p, Stream stream) {
  p.rows = problem.sequences, p.ids = problem.ids;
  Module(ScheduleVariant(), stream).Launch("hopper_ids_spans", problem.rows, kSpanThreads, 0, &p);
  Sequences runs = problem.sequences;
  runs.spans = {p.spans, 4 * p.capacity}, runs.per_row = p.capacity;
  return runs;
}

}  // namespace jax_fattn::hopper
