#include "xla_ffi/cudnn/plan_cache.h"

#include <atomic>
#include <future>
#include <stdexcept>
#include <thread>

#include "tests/native/expect.h"
#include "xla_ffi/runtime/disposal.h"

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

void EachDeviceHasItsOwnPlansAndItsOwnShare() {
  Cache cache(2);
  for (int64_t batch : {1, 2, 1, 2, 3}) {
    for (int device = 0; device < 8; ++device) {
      Problem problem = WithBatch(batch);
      problem.device = device;
      EXPECT(*cache.Get(problem, [&] { return std::make_shared<int64_t>(device); }) == device);
    }
  }
  const CacheInfo info = cache.Info();
  EXPECT(info.hits == 16 && info.misses == 24 && info.maxsize == 16 && info.currsize == 16);
}

// As a plan's would while a collective waits for a launch that this thread has yet to make.
void NeitherEvictionNorClearingWaitsForAPlanToBeFreed() {
  struct Slow {
    std::shared_future<void> device_is_idle;
    std::atomic<int>& freed;
    ~Slow() { device_is_idle.wait(), ++freed; }
  };
  std::promise<void> finish;
  const std::shared_future<void> idle = finish.get_future();
  std::atomic<int> freed = 0;
  PlanCache<Slow> cache(1);
  for (int64_t batch : {1, 2, 3}) {
    cache.Get(WithBatch(batch), [&] { return FreedInBackground(new Slow{idle, freed}); });
  }
  cache.Clear();
  EXPECT(freed == 0);
  finish.set_value();
  WaitUntilFreed();
  EXPECT(freed == 3);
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
  EachDeviceHasItsOwnPlansAndItsOwnShare();
  NeitherEvictionNorClearingWaitsForAPlanToBeFreed();
  APlanInUseOutlivesItsEviction();
  AFailedBuildIsNotKept();
  ASlowBuildBlocksOnlyItsOwnProblem();
  ThreadsGetTheirOwnPlansWhileItEvictsAndClears();
}
