#include "xla_ffi/cudnn/plan_cache.h"

#include <atomic>
#include <future>
#include <stdexcept>
#include <thread>

#include "tests/native/expect.h"

namespace jax_fattn::cudnn {
namespace {

using Cache = PlanCache<int64_t>;

Problem WithBatch(int64_t batch) {
  Problem problem;
  problem.batch = batch;
  return problem;
}

std::shared_ptr<const int64_t> Get(Cache& cache, int64_t batch) {
  return cache.Get(WithBatch(batch), [&] { return std::make_shared<int64_t>(batch); });
}

void DropsTheLeastRecentlyUsed() {
  Cache cache(2);
  for (int64_t batch : {1, 2, 1, 3}) Get(cache, batch);
  const auto plans = cache.Plans();
  EXPECT(plans.size() == 2 && *plans[0] == 3 && *plans[1] == 1);
  EXPECT(cache.Info().hits == 1 && cache.Info().misses == 3);
}

void EachDeviceHasItsOwnPlan() {
  Cache cache(8);
  for (int device = 0; device < 8; ++device) {
    Problem problem = WithBatch(1);
    problem.device = device;
    EXPECT(*cache.Get(problem, [&] { return std::make_shared<int64_t>(device); }) == device);
  }
}

void APlanInUseOutlivesItsEviction() {
  Cache cache(1);
  auto held = Get(cache, 1);
  const std::weak_ptr<const int64_t> watched = held;
  Get(cache, 2);
  cache.Clear();
  EXPECT(*held == 1);
  held.reset();
  EXPECT(watched.expired());
}

void AFailedBuildIsNotKept() {
  Cache cache(2);
  try {
    cache.Get(WithBatch(1), []() -> std::shared_ptr<int64_t> { throw std::runtime_error("no"); });
    EXPECT(false);
  } catch (const std::runtime_error&) {
    EXPECT(cache.Info().currsize == 0);
  }
  EXPECT(*Get(cache, 1) == 1);
}

void ASlowBuildBlocksOnlyItsOwnProblem() {
  Cache cache(4);
  std::promise<void> started, release;
  std::atomic<int> builds = 0;
  const auto slow = [&] {
    cache.Get(WithBatch(1), [&] {
      if (builds++ == 0) started.set_value(), release.get_future().wait();
      return std::make_shared<int64_t>(1);
    });
  };
  std::thread first(slow), second(slow);
  started.get_future().wait();
  EXPECT(*Get(cache, 2) == 2);
  release.set_value();
  first.join(), second.join();
  EXPECT(builds == 1);
}

void ThreadsGetTheirOwnPlansWhileItEvictsAndClears() {
  Cache cache(4);
  std::vector<std::thread> threads;
  for (int thread = 0; thread < 8; ++thread) {
    threads.emplace_back([&, thread] {
      for (int i = 0; i < 20000; ++i) {
        const int64_t batch = (i * (thread + 1)) % 11;
        EXPECT(*Get(cache, batch) == batch && cache.Info().currsize <= 4);
        if (i % 1000 == thread) cache.Clear();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace
}  // namespace jax_fattn::cudnn

int main() {
  using namespace jax_fattn::cudnn;
  DropsTheLeastRecentlyUsed();
  EachDeviceHasItsOwnPlan();
  APlanInUseOutlivesItsEviction();
  AFailedBuildIsNotKept();
  ASlowBuildBlocksOnlyItsOwnProblem();
  ThreadsGetTheirOwnPlansWhileItEvictsAndClears();
}
