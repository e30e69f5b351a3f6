// A thread-safe cache of plans. Each device has its own share, beyond which the least recently used
// plans that nobody holds are freed. Freeing waits for the device, so only Get and Clear do it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <unordered_map>
#include <utility>
#include <vector>

#include "xla_ffi/cudnn/problem.h"

namespace jax_fattn::cudnn {

struct CacheInfo {
  size_t hits, misses, maxsize, currsize;
};

template <typename Plan>
class PlanCache {
 public:
  explicit PlanCache(size_t capacity_of_device) : capacity_(capacity_of_device) {}

  // The plan for `problem`, made by `build` on a miss. Threads that want the same one wait for a
  // single build, and others do not. A failed build is not kept.
  template <typename Build>
  std::shared_ptr<const Plan> Get(const Problem& problem, Build&& build) {
    Order evicted;  // Freed last, under no lock.
    std::shared_ptr<Entry> entry = Add(problem, evicted);
    try {
      const std::lock_guard<std::mutex> building(entry->mutex);
      if (!entry->plan) Keep(*entry, build());
    } catch (...) {
      entry.reset();
      const std::lock_guard<std::mutex> lock(mutex_);
      Evict(orders_[problem.device], 0, evicted, [](const Entry& x) { return !x.plan; });
      throw;
    }
    return {entry, entry->plan.get()};
  }

  // Gets the plan for a launch, which is what counts as a hit. The caller holds the plan, from Get.
  const Plan& Launching(const Problem& problem) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto found = index_.find(problem);
    if (found == index_.end() || !(*found->second)->plan) throw std::logic_error("it has no plan");
    Entry& entry = *Touch(found->second);
    ++hits_, entry.was_launched = true;
    return *entry.plan;
  }

  // Since the last Clear. By device, and then most recently used first.
  std::vector<std::shared_ptr<const Plan>> Launched() const {
    const std::lock_guard<std::mutex> lock(mutex_);
    std::vector<std::shared_ptr<const Plan>> plans;
    for (const auto& [device, order] : orders_) {
      for (const auto& entry : order) {
        if (entry->was_launched) plans.emplace_back(entry, entry->plan.get());
      }
    }
    return plans;
  }

  CacheInfo Info() const {
    const std::lock_guard<std::mutex> lock(mutex_);
    return {hits_, misses_, capacity_ * std::max<size_t>(orders_.size(), 1), index_.size()};
  }

  void Clear() {
    Order evicted;
    const std::lock_guard<std::mutex> lock(mutex_);
    for (auto& [device, order] : orders_) {
      Evict(order, 0, evicted, IsAny);
      for (const auto& entry : order) entry->was_launched = false;
    }
    hits_ = misses_ = 0;
  }

 private:
  struct Entry {
    explicit Entry(const Problem& problem) : problem(problem) {}
    const Problem problem;
    std::mutex mutex;                  // Held while it is built.
    std::unique_ptr<const Plan> plan;  // Set under both mutexes.
    bool was_launched = false;
  };
  using Order = std::list<std::shared_ptr<Entry>>;

  static bool IsAny(const Entry&) { return true; }

  std::shared_ptr<Entry> Add(const Problem& problem, Order& evicted) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (const auto found = index_.find(problem); found != index_.end()) return Touch(found->second);
    ++misses_;
    Order& order = orders_[problem.device];
    Evict(order, capacity_ - 1, evicted, IsAny);
    order.push_front(std::make_shared<Entry>(problem));
    index_.emplace(problem, order.begin());
    return order.front();
  }

  void Keep(Entry& entry, std::unique_ptr<const Plan> plan) {
    const std::lock_guard<std::mutex> lock(mutex_);
    entry.plan = std::move(plan);
  }

  const std::shared_ptr<Entry>& Touch(typename Order::iterator place) {
    Order& order = orders_[(*place)->problem.device];
    order.splice(order.begin(), order, place);
    return order.front();
  }

  // From the least recently used on, until `kept` are left.
  void Evict(Order& order, size_t kept, Order& evicted, bool (*may_go)(const Entry&)) {
    for (auto after = order.end(); after != order.begin() && order.size() > kept;) {
      const auto place = std::prev(after);
      if (place->use_count() > 1 || !may_go(**place)) {
        after = place;
        continue;
      }
      index_.erase((*place)->problem);
      evicted.splice(evicted.end(), order, place);
    }
  }

  const size_t capacity_;
  mutable std::mutex mutex_;
  std::map<int64_t, Order> orders_;
  std::unordered_map<Problem, typename Order::iterator, ProblemHash> index_;
  size_t hits_ = 0, misses_ = 0;
};

}  // namespace jax_fattn::cudnn
