// What the two blocks of a cluster do together, when each has a slice of the features. Without
// slices a block works alone, and none of this leaves any code.
#pragma once

#include "xla_ffi/kernels/attention/config.cuh"
#include "xla_ffi/kernels/common/queue.cuh"
#include "xla_ffi/kernels/sm90/cluster.cuh"
#include "xla_ffi/kernels/sm90/slices.h"
#include "xla_ffi/kernels/sm90/tile.cuh"

namespace jax_fattn::hopper {

inline constexpr Slices kSlices = {HEAD_SIZE, VALUE_SIZE};
inline constexpr bool kIsSliced = kSlices.count() > 1;
// These are the sizes of a slice.
inline constexpr int kHeadSize = kSlices.WidthOf(HEAD_SIZE),
                     kValueSize = kSlices.WidthOf(VALUE_SIZE);
inline constexpr bool kKeysAreValues = IS_SET(SHARES_POOL);  // A key's tile is the value's too.
static_assert(kIsSliced == IS_SET(HAS_PARTNER));
static_assert(!kKeysAreValues || (kIsSliced && kSlices.lead() == kValueSize));

#if HAS_PARTNER
#define WITH_PARTNER __cluster_dims__(2, 1, 1)
#else
#define WITH_PARTNER
#endif

// A worker is a block, with its partner if it has one.
INLINE int Slice() { return blockIdx.x % kSlices.count(); }
INLINE uint32_t Worker() { return blockIdx.x / kSlices.count(); }
INLINE uint32_t Workers() { return gridDim.x / kSlices.count(); }

// Loads this block's slice of some vectors. Tokens past `count` read as zeros.
template <bool kOfValue, int kRows, int kWidth, typename... Policy>
INLINE void LoadSlice(const Tile<kRows, kWidth>& tile, const TensorMap& map, int head, int first,
                      int count, Mbarrier done, Policy... policy) {
  constexpr Slices kOwn = kSlices;
#pragma unroll
  for (int i = 0; i < tile.kPanels; ++i) {
    const int place = i * kPanelWidth;
    const FeatureRun run = kOfValue ? kOwn.OfValue(Slice(), place) : kOwn.OfHead(Slice(), place);
    TmaLoadPanel(tile.RowAddress(0, i), map, run.first, head, first, count, done, policy...);
  }
}

// Prefetches it into L2.
template <bool kOfValue>
INLINE void PrefetchSlice(const TensorMap& map, int head, int first, int count) {
  constexpr Slices kOwn = kSlices;
#pragma unroll
  for (int place = 0; place < (kOfValue ? kValueSize : kHeadSize); place += kPanelWidth) {
    const FeatureRun run = kOfValue ? kOwn.OfValue(Slice(), place) : kOwn.OfHead(Slice(), place);
    TmaPrefetchPanel(map, run.first, head, first, count);
  }
}

// How many of a run's words of 16 bytes lie in a vector of `words`. It may be negative.
INLINE int WordsInside(FeatureRun run, int words) {
  return min(run.count / 8, words - run.first / 8);
}

// The first block tells the second what it has taken from the queue.
struct Mailbox {
  uint64_t barriers[2];
  int32_t number;

  INLINE Mbarrier full() const { return Mbarrier(SharedAddress(barriers, 0)); }
  INLINE Mbarrier empty() const { return Mbarrier(SharedAddress(barriers, 1)); }
  INLINE void Init() { full().Init(1), empty().Init(1); }
};

// One warp of each block has this.
class Agreement {
 public:
  template <typename Shared>
  INLINE explicit Agreement(const Shared& shared) {
    if constexpr (kIsSliced) mailbox_ = &shared.mailbox;
  }

  // Both warps get what `find` gives the first.
  template <typename Find>
  INLINE int On(const Find& find) {
    if (!kIsSliced) return find();
    const uint32_t address = SharedAddress(&mailbox_->number);
    int number;
    if (Slice() == 0) {
      number = find();
      mailbox_->empty().Wait(phase_ ^ 1);
      if (Lane() == 0) StoreToPartner(address, number, mailbox_->full());
    } else {
      if (Lane() == 0) mailbox_->full().ArriveExpectTx(sizeof(number));
      mailbox_->full().Wait(phase_);
      number = ReadWordsAsWarp<int>(address);
      FinishLoads(), ArriveAtPartner(mailbox_->empty());
    }
    __syncwarp();
    return phase_ ^= 1, number;
  }

  // `dealt` items were given out in advance.
  INLINE int OnNextItem(WorkQueue* queue, int dealt = Workers()) {
    return On([&] { return TakeIndex(queue, dealt); });
  }

 private:
  const Mailbox* mailbox_ = nullptr;
  uint32_t phase_ = 0;
};

// A warp's partial dot products arrive here from the same warp of the partner. Two warpgroups take
// turns at one buffer. A buffer for each is no faster, and slows the backward.
template <int kWarpgroups, int kColumns>
struct alignas(16) Exchanges {
  static_assert(!kIsSliced || kWarpgroups <= 2);
  using OfWarp = float[16 * kColumns];

  OfWarp dots[4];
  uint64_t full[4 * kWarpgroups];
  uint64_t empty[4 * kWarpgroups];  // The partner's buffer is free for this warp.

  INLINE void Init() {
    for (int warp = 0; warp < 4 * kWarpgroups; ++warp)
      Mbarrier(SharedAddress(full, warp)).Init(1), Mbarrier(SharedAddress(empty, warp)).Init(1);
  }
};

// Each of a block's first warps has one. Both partners get the same bits, since they only add.
template <int kWarpgroups, int kColumns>
class Exchange {
  using Memory = Exchanges<kWarpgroups, kColumns>;
  using Dots = float[kColumns / 2];

 public:
  template <typename Shared>
  INLINE explicit Exchange(const Shared& shared) {
    if constexpr (kIsSliced) memory_ = &shared.exchanges, warp_ = Uniform(threadIdx.x / 32);
  }

  INLINE void Send(const Dots& dots) const {
    if constexpr (kIsSliced) {
      const bool comes_first = warp_ < 4;  // It finds the buffer free at the start.
      Mbarrier(SharedAddress(memory_->empty, warp_)).Wait(phase_ ^ comes_first);
#pragma unroll
      for (int i = 0; i < kColumns / 2; i += 4)
        StoreToPartner(AddressOf(i), {dots[i], dots[i + 1], dots[i + 2], dots[i + 3]}, full());
      if (Lane() == 0) full().ArriveExpectTx(sizeof(Memory::OfWarp));
    }
  }

  INLINE void AddReceived(Dots& dots) {
    if constexpr (kIsSliced) {
      full().Wait(phase_);
#pragma unroll
      for (int i = 0; i < kColumns / 2; i += 4) {
        uint32_t words[4];
        LoadWord(AddressOf(i), words);
#pragma unroll
        for (int j = 0; j < 4; ++j) dots[i + j] += __uint_as_float(words[j]);
      }
      FinishLoads();
      const int next_warp = kWarpgroups > 1 ? warp_ ^ 4 : warp_;
      ArriveAtPartner(Mbarrier(SharedAddress(memory_->empty, next_warp)));
      phase_ ^= 1;
    }
  }

  INLINE void Complete(Dots& dots) { Send(dots), AddReceived(dots); }

 private:
  INLINE Mbarrier full() const { return Mbarrier(SharedAddress(memory_->full, warp_)); }
  INLINE uint32_t AddressOf(int element) const {
    return SharedAddress(memory_->dots, warp_ % 4) + 16 * Lane() + 32 * sizeof(float) * element;
  }

  const Memory* memory_ = nullptr;
  int warp_ = 0;
  uint32_t phase_ = 0;
};

// All threads call this once the barriers are set up. Some of each block call it again at their
// end, since a block's memory must last until its partner has stopped writing to it.
INLINE void MeetPartner() {
  if (kIsSliced) ClusterSync();
}

}  // namespace jax_fattn::hopper
