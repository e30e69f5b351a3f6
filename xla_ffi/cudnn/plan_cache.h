// A bounded, thread-safe cache that drops its least recently used entry.
#ifndef XLA_FFI_CUDNN_PLAN_CACHE_H_
#define XLA_FFI_CUDNN_PLAN_CACHE_H_

#include <cstddef>
#include <list>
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
  explicit PlanCache(size_t capacity) : capacity_(capacity) {}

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

  // Most recently used first.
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
    return {hits_, misses_, capacity_, order_.size()};
  }

  void Clear() {
    Order dropped;  // Destroyed after the lock is released: freeing a plan can wait for the GPU.
    std::lock_guard<std::mutex> lock(mutex_);
    dropped.swap(order_);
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
    std::shared_ptr<Entry> evicted;  // As in Clear.
    std::lock_guard<std::mutex> lock(mutex_);
    if (auto found = index_.find(problem); found != index_.end()) {
      ++hits_;
      order_.splice(order_.begin(), order_, found->second);
      return order_.front();
    }
    ++misses_;
    order_.push_front(std::make_shared<Entry>(problem));
    index_.emplace(problem, order_.begin());
    if (order_.size() > capacity_) {
      evicted = std::move(order_.back());
      order_.pop_back();
      index_.erase(evicted->problem);
    }
    return order_.front();
  }

  void Forget(const std::shared_ptr<Entry>& entry) {
    std::lock_guard<std::mutex> lock(mutex_);
    auto found = index_.find(entry->problem);
    if (found == index_.end() || *found->second != entry) return;
    order_.erase(found->second);
    index_.erase(found);
  }

  Order Snapshot() const {
    std::lock_guard<std::mutex> lock(mutex_);
    return order_;
  }

  const size_t capacity_;
  mutable std::mutex mutex_;
  Order order_;
  std::unordered_map<Problem, typename Order::iterator, ProblemHash> index_;
  size_t hits_ = 0, misses_ = 0;
};

}  // namespace jax_fattn::cudnn

#endif  // XLA_FFI_CUDNN_PLAN_CACHE_H_
