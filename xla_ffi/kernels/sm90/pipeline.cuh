// A pipeline of stages in shared memory, through which producers hand work to consumers.
#pragma once

#include "xla_ffi/kernels/sm90/ptx.cuh"

namespace jax_fattn {

template <int kStages>
struct Pipeline {
  uint64_t barriers[2][kStages];

  INLINE Mbarrier full(int stage) const { return Mbarrier(SharedAddress(barriers[0], stage)); }
  INLINE Mbarrier empty(int stage) const { return Mbarrier(SharedAddress(barriers[1], stage)); }

  INLINE void Init(int writers, int readers) {
    for (int stage = 0; stage < kStages; ++stage)
      full(stage).Init(writers), empty(stage).Init(readers);
  }
};

// Where one warp is in a pipeline. Every writer and reader visits every stage, in order.
template <int kStages>
class PipelineState {
 public:
  INLINE explicit PipelineState(Pipeline<kStages>& pipeline) : pipeline_(pipeline) {}
  INLINE int stage() const { return stage_; }
  INLINE int stage_and_phase() const { return stage_ + phase_ * kStages; }
  INLINE Mbarrier full() const { return pipeline_.full(stage_); }
  INLINE void WaitUntilFull() const { full().Wait(phase_); }
  INLINE bool IsFull() const { return full().HasPassed(phase_); }
  INLINE void WaitUntilEmpty() const { pipeline_.empty(stage_).Wait(phase_ ^ 1); }
  INLINE void Release() { pipeline_.empty(stage_).ArriveAsWarp(), Advance(); }
  // These two are for a pipeline that counts threads, as racecheck needs where each lane has its
  // own words.
  INLINE void FillAsLane() { full().ArriveExpectTx(0), Advance(); }
  INLINE void ReleaseAsLane() { pipeline_.empty(stage_).ArriveExpectTx(0), Advance(); }

  // This is for a reader that has advanced before it is done with a stage.
  INLINE void Release(int stage, bool is_held) const {
    pipeline_.empty(stage).ArriveAsWarp(is_held);
  }

  INLINE void Advance() {
    if (++stage_ == kStages) stage_ = 0, phase_ ^= 1;
  }

 private:
  Pipeline<kStages>& pipeline_;
  int stage_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace jax_fattn
