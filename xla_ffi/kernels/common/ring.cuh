// A ring of slots in shared memory, through which producers hand work to consumers.
#ifndef XLA_FFI_KERNELS_COMMON_RING_CUH_
#define XLA_FFI_KERNELS_COMMON_RING_CUH_

#include "xla_ffi/kernels/common/ptx.cuh"

namespace jax_fattn {

template <int kSlots>
struct Ring {
  uint64_t barriers[2][kSlots];

  INLINE Barrier full(int slot) const { return Barrier(SharedAddress(barriers[0], slot)); }
  INLINE Barrier empty(int slot) const { return Barrier(SharedAddress(barriers[1], slot)); }

  INLINE void Init(int writers, int readers) {
    for (int slot = 0; slot < kSlots; ++slot) full(slot).Init(writers), empty(slot).Init(readers);
  }
};

// Where one warp is in a ring. Every writer and reader visits every slot, in order.
template <int kSlots>
class Cursor {
 public:
  INLINE explicit Cursor(Ring<kSlots>& ring) : ring_(ring) {}
  INLINE int slot() const { return slot_; }
  INLINE Barrier full() const { return ring_.full(slot_); }
  INLINE void WaitUntilFull() const { full().Wait(lap_); }
  INLINE void WaitUntilEmpty() const { ring_.empty(slot_).Wait(lap_ ^ 1); }
  INLINE void Release() { ring_.empty(slot_).ArriveAsWarp(), Advance(); }
  // For a ring that counts threads, as racecheck needs where each lane has its own words.
  INLINE void FillAsLane() { full().ArriveExpecting(0), Advance(); }
  INLINE void ReleaseAsLane() { ring_.empty(slot_).ArriveExpecting(0), Advance(); }

  INLINE void Advance() {
    if (++slot_ == kSlots) slot_ = 0, lap_ ^= 1;
  }

 private:
  Ring<kSlots>& ring_;
  int slot_ = 0;
  uint32_t lap_ = 0;
};

}  // namespace jax_fattn

#endif  // XLA_FFI_KERNELS_COMMON_RING_CUH_
