// A bounded, thread-safe cache. Each device has its own share, from which the least recently used
// entry is dropped.
#ifndef XLA_FFI_CUDNN_PLAN_CACHE_H_
#define XLA_FFI_CUDNN_PLAN_CACHE_H_

#include <algorithm>
#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <mutex>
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

  // The plan for `problem`, made by `build` on a miss. Builds of different problems run in
  // parallel; threads that want the same one wait for a single build. A failed build is not kept.
  // The returned plan outlives its eviction.
  template <typename Build>
  std::shared_ptr<const Plan> Get(const Problem& problem, Build&& build) {
    const std::shared_ptr<Entry> entry = Touch(problem);
    std::lock_guard<std::mutex> building(entry->mutex);
    if (!entry->plan) {
      try {
        entry->plan = build();
      } catch (...) {
        Forget(entry);
        throw;
      }
    }
    return entry->plan;
  }

  // By device, and then most recently used first.
  std::vector<std::shared_ptr<const Plan>> Plans() const {
    std::vector<std::shared_ptr<const Plan>> plans;
    for (const auto& entry : Snapshot()) {
      std::lock_guard<std::mutex> building(entry->mutex);
      if (entry->plan) plans.push_back(entry->plan);
    }
    return plans;
  }

  CacheInfo Info() const {
    std::lock_guard<std::mutex> lock(mutex_);
    return {hits_, misses_, capacity_ * std::max<size_t>(orders_.size(), 1), index_.size()};
  }

  void Clear() {
    std::lock_guard<std::mutex> lock(mutex_);
    for (auto& [device, order] : orders_) order.clear();
    index_.clear();
    hits_ = misses_ = 0;
  }

 private:
  struct Entry {
    explicit Entry(const Problem& problem) : problem(problem) {}
    const Problem problem;
    std::mutex mutex;
    std::shared_ptr<const Plan> plan;
  };
  using Order = std::list<std::shared_ptr<Entry>>;

  std::shared_ptr<Entry> Touch(const Problem& problem) {
    std::lock_guard<std::mutex> lock(mutex_);
    Order& order = orders_[problem.device];
    if (auto found = index_.find(problem); found != index_.end()) {
      ++hits_;
      order.splice(order.begin(), order, found->second);
      return order.front();
    }
    ++misses_;
    order.push_front(std::make_shared<Entry>(problem));
    index_.emplace(problem, order.begin());
    if (order.size() > capacity_) {
      index_.erase(order.back()->problem);
      order.pop_back();
    }
    return order.front();
  }

  void Forget(const std::shared_ptr<Entry>& entry) {
    std::lock_guard<std::mutex> lock(mutex_);
    auto found = index_.find(entry->problem);
    if (found == index_.end() || *found->second != entry) return;
    orders_[entry->problem.device].erase(found->second);
    index_.erase(found);
  }

  Order Snapshot() const {
    std::lock_guard<std::mutex> lock(mutex_);
    Order all;
    for (const auto& [device, order] : orders_) all.insert(all.end(), order.begin(), order.end());
    return all;
  }

  const size_t capacity_;
  mutable std::mutex mutex_;
  std::map<int64_t, Order> orders_;
  std::unordered_map<Problem, typename Order::iterator, ProblemHash> index_;
  size_t hits_ = 0, misses_ = 0;
};

}  // namespace jax_fattn::cudnn

#endif  // XLA_FFI_CUDNN_PLAN_CACHE_H_
