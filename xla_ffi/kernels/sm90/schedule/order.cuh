// One block splits the jobs that are long beside a worker's load, and sorts them all. Heads go one
// after another, so that their tiles meet in L2, but no job comes so late that it would end alone.
// Jobs of one rank come in any order, which changes no result.
#pragma once

#include "xla_ffi/kernels/common/block.cuh"
#include "xla_ffi/kernels/sm90/schedule/params.h"

namespace jax_fattn::hopper {

class JobSorter {
  static constexpr int kMostSplits = 64, kRanks = kOrderThreads;
  static constexpr float kSparseShare = 0.8f;  // Sparse jobs visit less than this of their span.

 public:
  struct Shared {
    int places[kRanks];
    int64_t steps[32], cells[32];  // The totals of each warp.
    int most_steps[32], slots;
  };

  INLINE JobSorter(const Jobs& jobs, int workers, int cell_shift, Shared& shared)
      : jobs_(jobs),
        shared_(shared),
        workers_(workers),
        cell_shift_(cell_shift),
        count_(jobs.Count()) {}

  INLINE void Run() {
    Measure();
    const int count = jobs_.keeps_order ? PutInOrder() : PutByRank();
    __syncthreads();
    const float time = fmaxf(load_, longest_split_) * jobs_.step_time;
    if (threadIdx.x == 0) *jobs_.queue = {{0, count, shared_.slots}, most_steps_, time, is_sparse_};
  }

 private:
  INLINE int PutByRank() const {
    ForEachJob([&](const Job& job, int splits) {
      const int rank = RankOf(job, splits), place = Reserve(rank, splits);
      if (splits) jobs_.ranks[job.index] = {rank, place};
    });
    __syncthreads();
    int count = 0;
    shared_.places[threadIdx.x] = SumBeforeThread(shared_.places[threadIdx.x], count);
    __syncthreads();
    ForEachJob([&](const Job& job, int splits) {
      if (!splits) return;
      const auto [rank, place] = jobs_.ranks[job.index];
      Put(job, splits, shared_.places[rank] + place);
    });
    return count;
  }

  INLINE int PutInOrder() const {
    int count = 0;
    for (int i = threadIdx.x; i - int(threadIdx.x) < count_; i += kOrderThreads) {
      const auto [head, strip] =
          AtPlace(min(i, count_ - 1), jobs_.heads, jobs_.PerHead(), jobs_.section);
      const Job job = jobs_.surveyed[head * jobs_.PerHead() + strip];
      const int splits = i < count_ ? SplitsOf(job) : 0, place = SumBeforeThread(splits, count);
      if (splits) Put(job, splits, place);
    }
    return count;
  }

  INLINE int SplitsOf(const Job& job) const {
    const int most = max(min(job.end - job.begin, kMostSplits), 1);
    return job.steps < 2 * share_ ? 1 : min(job.steps / share_, most);
  }

  INLINE void Measure() {
    shared_.places[threadIdx.x] = 0;
    if (threadIdx.x == 0) shared_.slots = 0;
    int64_t steps = 0, cells = 0;
    int most = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < count_; i += kOrderThreads) {
      const Job job = jobs_.surveyed[i];
      steps += job.steps, cells += job.end - job.begin, most = max(most, job.steps);
    }
    steps = SumOfLanes(steps), cells = SumOfLanes(cells), most = __reduce_max_sync(~0u, most);
    const int warp = threadIdx.x / 32;
    if (Lane() == 0)
      shared_.steps[warp] = steps, shared_.cells[warp] = cells, shared_.most_steps[warp] = most;
    __syncthreads();
    steps = SumOfLanes(shared_.steps[Lane()]), cells = SumOfLanes(shared_.cells[Lane()]);
    most_steps_ = __reduce_max_sync(~0u, shared_.most_steps[Lane()]);

    const float spanned = float(cells << cell_shift_) * jobs_.in_series * jobs_.at_each_step;
    is_sparse_ = float(steps) * jobs_.step_tokens < kSparseShare * spanned;
    // Sparse jobs drift apart, and so need more of L2 for each head.
    section_ = is_sparse_ ? CeilDiv(jobs_.section, 2) : jobs_.section;

    // A job costs about a step beside its own.
    const float total = steps + count_;
    load_ = total / workers_;
    // No split is shorter than this, so they cannot outnumber the slots.
    const float share = 1.001f * total / min(jobs_.most_slots, 2 * workers_) + 1;
    share_ = fminf(fmaxf(share, jobs_.least_steps), kLargestInt / 4);
    longest_split_ = min(most_steps_, max(2 * share_, most_steps_ / kMostSplits)) + 1;
  }

  // All lanes visit together. Those that have no job have no splits.
  template <typename Visit>
  INLINE void ForEachJob(const Visit& visit) const {
    for (int i = threadIdx.x; i - Lane() < count_; i += kOrderThreads) {
      const Job job = jobs_.surveyed[min(i, count_ - 1)];
      visit(job, i < count_ ? SplitsOf(job) : 0);
    }
  }

  // A job ranks by the share of the whole call that should have run when the job starts.
  INLINE int RankOf(const Job& job, int splits) const {
    const float steps = __fdividef(job.steps, max(splits, 1));
    const uint32_t later_heads = jobs_.heads - 1 - uint32_t(job.index) / jobs_.PerHead();
    const float later_sections = later_heads / section_ + __fdividef(steps, longest_split_);
    const float for_cache = __fdividef(later_sections, CeilDiv<uint32_t>(jobs_.heads, section_));
    const float for_balance =
        __fdividef(steps, fmaxf(__fdividef(load_, jobs_.lead), longest_split_));
    return (kRanks - 1) * __saturatef(1 - fmaxf(for_cache, for_balance));
  }

  // Neighbours mostly have one rank, and share an atomic addition.
  INLINE int Reserve(int rank, int splits) const {
    const uint32_t peers = __match_any_sync(~0u, splits == 1 ? rank : -1 - Lane());
    const int leader = __ffs(peers) - 1;
    const int first =
        Lane() == leader ? atomicAdd(&shared_.places[rank], splits * __popc(peers)) : 0;
    return __shfl_sync(~0u, first, leader) + __popc(peers & ((1u << Lane()) - 1));
  }

  INLINE void Put(const Job& job, int splits, int place) const {
    if (splits == 1) return void(jobs_.ordered[place] = job);
    const int slot = atomicAdd(&shared_.slots, splits);
    const auto cut = [&](int split) -> uint16_t {
      return job.begin + (job.end - job.begin) * split / splits;
    };
    for (int i = 0; i < splits; ++i) {
      jobs_.ordered[place + i] = {job.index, cut(i), cut(i + 1), job.steps / splits, slot + i};
      jobs_.splits[slot + i] = {job.index, i, splits};
    }
  }

  const Jobs& jobs_;
  Shared& shared_;
  const int workers_, cell_shift_, count_;
  float load_, longest_split_;  // Both count in steps, as is the share.
  int most_steps_, share_, section_;
  bool is_sparse_;
};

}  // namespace jax_fattn::hopper
