// Runs device code on the host as one warp. Its lanes take turns, and meet at each warp operation.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <numeric>

#include "tests/native/expect.h"

#define __device__
#define __forceinline__ inline
using std::max;
using std::min;

inline struct {
  int x;
} threadIdx;

class HostWarp {
 public:
  using Values = std::array<int64_t, 32>;

  static void Run(std::function<void()> body) {
    body_ = std::move(body), finished_ = 0;
    for (int lane = 0; lane < 32; ++lane) {
      getcontext(&lanes_[lane]);
      lanes_[lane].uc_stack.ss_sp = stacks_[lane];
      lanes_[lane].uc_stack.ss_size = sizeof(stacks_[lane]);
      lanes_[lane].uc_link = &main_;
      makecontext(&lanes_[lane], RunLane, 0);
    }
    while (finished_ == 0) {
      for (threadIdx.x = 0; threadIdx.x < 32; ++threadIdx.x) {
        swapcontext(&main_, &lanes_[threadIdx.x]);
      }
      gathered_ = offered_;
    }
    EXPECT(finished_ == 32);  // On the device, the others would wait for ever.
  }

  static const Values& Gather(int64_t value) {
    offered_[threadIdx.x] = value;
    swapcontext(&lanes_[threadIdx.x], &main_);
    return gathered_;
  }

 private:
  static void RunLane() { body_(), ++finished_; }

  static inline std::function<void()> body_;
  static inline ucontext_t main_, lanes_[32];
  static inline char stacks_[32][1 << 16];
  static inline Values offered_, gathered_;
  static inline int finished_;
};

inline int __shfl_sync(unsigned, int value, int lane) { return HostWarp::Gather(value)[lane]; }

inline int64_t __shfl_xor_sync(unsigned, int64_t value, int bits) {
  return HostWarp::Gather(value)[threadIdx.x ^ bits];
}

inline int __reduce_add_sync(unsigned, int value) {
  const auto& all = HostWarp::Gather(value);
  return std::accumulate(all.begin(), all.end(), int64_t{0});
}

inline int __reduce_max_sync(unsigned, int value) {
  const auto& all = HostWarp::Gather(value);
  return *std::max_element(all.begin(), all.end());
}

inline int __reduce_min_sync(unsigned mask, int value) { return -__reduce_max_sync(mask, -value); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
