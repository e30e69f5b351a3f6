// A block's run of sorted entries, which it takes in steps. The entries of a step all name one
// block of keys, and their groups of heads fill a tile's rows.
#pragma once

#include "xla_ffi/kernels/sm90/lists/gather.cuh"

namespace jax_fattn::hopper::lists {

inline constexpr uint32_t kGroup = GROUP;
inline constexpr int kBlockSize = BLOCK_SIZE, kKeyTile = KEY_TILE, kStages = STAGES;
inline constexpr BlockTiling kTiling = {kHeadSize, kValueSize, kGroup, kKeyTile, kStages};
inline constexpr int kStepEntries = kTiling.step_entries(), kBitWords = CeilDiv(kBlockSize, 32);

struct Step {
  int first, count, block;  // The run has ended if the count is zero.

  INLINE bool Has(uint32_t row) const { return row < count * kGroup; }
  // A row that the step lacks gets a place that exists, but means nothing.
  INLINE uint32_t PlaceOf(uint32_t row) const { return first + row / kGroup; }
};

struct RunMemory {
  static constexpr int kPlaces = kTiling.run_places();

  uint4 bits[kPlaces];
  int32_t blocks[kPlaces];
  uint32_t vectors[kPlaces], shares[kPlaces];  // Each is the group's first.
};

template <int kThreads>
class Run {
 public:
  // All the block's threads make one.
  INLINE Run(const Params& p, RunMemory& memory) : p_(p), memory_(memory) {
    const int part = blockIdx.x / p.runs, first = blockIdx.x % p.runs * p.run_entries;
    const int own_pair = part / p.launch_chunks, own_chunk = part % p.launch_chunks;
    const int length = min(p.run_entries, p.chunk_entries() - first);
    const int first_token = p.first_token + own_chunk * p.chunk_tokens;
    pair = p.first_pair + own_pair;
    for (int i = threadIdx.x; i < RunMemory::kPlaces; i += kThreads) {
      const int64_t place = p.FirstPlace(pair) + int64_t{own_chunk} * p.chunk_entries() + first + i;
      const int block = LoadIf(i < length, p.lists.sorted_indices + place, -1);
      const int entry = LoadIf(i < length, p.lists.sorted_entries + place, 0);
      const uint32_t* words =
          p.lists.bits + (p.ListOf(pair, first_token) * p.count + entry) * kBitWords;
      uint32_t bits[4] = {};
#pragma unroll
      for (int j = 0; j < kBitWords; ++j) bits[j] = block < 0 ? 0 : __ldg(words + j);
      memory.bits[i] = {bits[0], bits[1], bits[2], bits[3]}, memory.blocks[i] = block;
      memory.vectors[i] = p.VectorOf(pair, first_token + p.by_count.Quotient(entry));
      memory.shares[i] = (uint32_t(part) * p.chunk_entries() + entry) * kGroup;
    }
    __syncthreads();
  }

  INLINE Step After(const Step& last = {}) const {
    const int first = last.first + last.count;
    Step step{first, 0, Uniform(memory_.blocks[first])};
#pragma unroll
    for (int i = 0; i < kStepEntries; i += 32) {
      const bool may_join = i + Lane() < kStepEntries && step.block >= 0;
      const int block = memory_.blocks[first + (may_join ? i + Lane() : 0)];
      step.count += __popc(__ballot_sync(~0u, may_join && block == step.block));
    }
    return step;
  }

  INLINE uint32_t VectorOf(const Step& step, uint32_t row) const {
    return memory_.vectors[step.PlaceOf(row)] + row % kGroup;
  }
  INLINE uint32_t ShareOf(const Step& step, uint32_t row) const {
    return memory_.shares[step.PlaceOf(row)] + row % kGroup;
  }

  // Calls `copy(row, vector, exists)` for this thread's rows.
  template <typename Copy>
  INLINE void Gather(const Step& step, const Copy& copy) const {
    constexpr uint32_t kAtOnce = kThreads / 8;
    const uint32_t first = threadIdx.x % kThreads / 8;
    uint32_t vectors[kRows / kAtOnce];
#pragma unroll
    for (int i = 0; i < kRows / kAtOnce; ++i) vectors[i] = VectorOf(step, first + i * kAtOnce);
#pragma unroll
    for (int i = 0; i < kRows / kAtOnce; ++i)
      copy(first + i * kAtOnce, vectors[i], step.Has(first + i * kAtOnce));
  }

  // It reads only the keys that an entry from `step` on sees. Any other may hold NaN, or not exist.
  template <typename Keys, typename Values>
  INLINE void GatherKeys(const Step& step, const Keys& keys, const Values& values) const {
    const int block = step.block;
    uint32_t seen[4] = {};
    for (int i = step.first + Lane(); i < RunMemory::kPlaces && memory_.blocks[i] == block;
         i += 32) {
      uint32_t bits[4];
      LoadWord(SharedAddress(memory_.bits, i), bits);
#pragma unroll
      for (int j = 0; j < kBitWords; ++j) seen[j] |= bits[j];
    }
#pragma unroll
    for (int j = 0; j < kBitWords; ++j) seen[j] = __reduce_or_sync(~0u, seen[j]);
#pragma unroll
    for (int first = 0; first < kKeyTile; first += kThreads / 8) {
      const int row = first + threadIdx.x / 8;
      const uint32_t vector = p_.FirstKeyOf(pair) + (block * kBlockSize + row) * p_.kv_heads.value;
      const bool is_seen = seen[first / 32] >> row % 32 & 1;
      CopyWholeRow<kHeadSize>(keys, row, p_.key, vector, is_seen);
      CopyWholeRow<kValueSize>(values, row, p_.value, vector, is_seen);
    }
  }

  // Hides columns of a result for the keys from `first_word` times 32 on.
  template <int kCount>
  INLINE void Hide(float (&result)[kCount], float hidden, const Step& step,
                   int first_word = 0) const {
    constexpr int kWords = CeilDiv(2 * kCount, 32);
    uint32_t bits[2][4], all = ~0u;
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      LoadWord(SharedAddress(memory_.bits, step.PlaceOf(RowOfLane(second))), bits[second]);
#pragma unroll
      for (int i = 0; i < kWords; ++i) all &= bits[second][first_word + i];
    }
    if (__all_sync(~0u, all == ~0u && step.Has(RowOfLane(1)))) return;
    uint32_t columns[2];
#pragma unroll
    for (int second = 0; second < 2; ++second)
      columns[second] =
          step.Has(RowOfLane(second)) ? ColumnsOf<kWords>(bits[second] + first_word) : 0;
    HideOtherColumns(result, columns, hidden);
  }

  int pair;

 private:
  const Params& p_;
  RunMemory& memory_;
};

}  // namespace jax_fattn::hopper::lists
