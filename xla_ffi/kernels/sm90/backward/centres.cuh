// Finds what the keys of a sequence have in common, such as a projection's bias.
//
// A row of the logits' gradient has a known sum, which rounding misses. The excess multiplies that
// common part, and can swamp dquery. So the last pass subtracts the excess times a centre of the
// keys. Any vector near their mean will do, and a sample finds one.
#ifndef XLA_FFI_KERNELS_SM90_BACKWARD_CENTRES_CUH_
#define XLA_FFI_KERNELS_SM90_BACKWARD_CENTRES_CUH_

#include "xla_ffi/kernels/common/mask.cuh"
#include "xla_ffi/kernels/sm90/backward/words.cuh"

namespace jax_fattn::hopper {

INLINE uint4* CentreOf(const Params& p, int row, int sequence, int kv_head) {
  const int64_t vector = (row * p.sequences.per_row + sequence) * p.kv_heads + kv_head;
  return reinterpret_cast<uint4*>(p.centres) + vector * kHeadWords;
}

// The job of a block or of a warp, for one key/value head of one sequence.
template <int kThreads>
class Centre {
  static constexpr int kWarps = kThreads / 32, kMostSamples = kWarps > 1 ? kThreads : 128;
  static constexpr int kLanes = kSizes.pass_lanes(), kAtOnce = kThreads / kLanes;
  static constexpr int kBatch = kLanes < 8 ? kLanes : 8;
  // A lane's eight features, and then these.
  enum { kWeight = 8, kCount, kSums };

 public:
  INLINE Centre(const Params& p, int row, int sequence, int kv_head)
      : p_(p), row_(row), sequence_(sequence), kv_head_(kv_head) {
    const Extent keys = p.sequences.Get(row, sequence, kKeySide);
    queries_ = p.sequences.Get(row, sequence, kQuerySide).length;
    shift_ = p.sequences.bottom_right ? keys.length - queries_ : 0;
    const Band band = p.sequences.BandOf(row);
    const int begin = Clamp(shift_ - band.left, 0, keys.length);
    first_ = keys.start + begin;
    keys_ = Clamp(queries_ + shift_ + band.right, begin, keys.length) - begin;
  }

  INLINE void Find() {
    __shared__ int of_teams[kPassThreads / kThreads][kMostSamples];
    int (&samples)[kMostSamples] = of_teams[threadIdx.x / kThreads];
    const int thread = threadIdx.x % kThreads;
#pragma unroll 1
    for (int i = thread; i < kMostSamples; i += kThreads) samples[i] = Sample(i);
    kWarps > 1 ? __syncthreads() : __syncwarp();
    for (int first = 0; first < min(keys_, kMostSamples); first += kBatch * kAtOnce) {
      uint4 words[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        words[i] = Load(samples[first + i * kAtOnce + thread / kLanes]);
#pragma unroll
      for (const uint4& word : words) Add(word);
    }
    SumOverTeam();
    float length = 0, centre[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) length += sums_[i] * sums_[i];
    // Directions that have nothing in common add up to a square of about their count.
    const bool is_common = SumOfGroup<kLanes>(length) > 1.5f * sums_[kCount];
#pragma unroll
    for (int i = 0; i < 8; ++i) centre[i] = is_common ? sums_[i] / sums_[kWeight] : 0;
    if (thread < kHeadWords) CentreOf(p_, row_, sequence_, kv_head_)[lane_] = Narrow(centre);
  }

 private:
  // Negative in place of a key that may be padding, since that can hold anything.
  INLINE int Sample(int index) const {
    if (index >= keys_) return -1;
    const int key =
        first_ + (keys_ > kMostSamples ? uint64_t(keys_) * index / kMostSamples : index);
    if (kHasBias && IsHiddenByBias(key)) return -1;
    return (kHasMask ? IsSeen(key) : !p_.ids.data || Id(key) >= 0) ? key : -1;
  }

  INLINE uint4 Load(int key) const {
    if (key < 0 || lane_ >= kHeadWords) return {};
    const int64_t vector = (int64_t{row_} * p_.kv_len + key) * p_.kv_heads + kv_head_;
    return __ldg(static_cast<const uint4*>(p_.key) + vector * kHeadWords + lane_);
  }

  INLINE int Id(int index) const { return __ldg(p_.ids.data + row_ * p_.ids.stride + index); }

  // From the query on its diagonal.
  INLINE bool IsHiddenByBias(int key) const {
    constexpr float kMasking = -9000;  // Some models mask with no more than -10,000.
    const Terms& terms = p_.terms;
    const int head = terms.first_head + (row_ * p_.kv_heads + kv_head_) * p_.group;
    if (kHasKeptKeys && !terms.kept_keys.Line(terms.kept_keys.IndexOf(head), 0)[key]) return true;
    const char* line = terms.bias.Line(terms.bias.IndexOf(head), max(key - shift_, 0));
    if (kIsWide<Bias>) return reinterpret_cast<const float*>(line)[key] < kMasking;
    return Unpack<Bias>(reinterpret_cast<const uint16_t*>(line)[key]).x < kMasking;
  }

  // By either of two likely queries: the one on its diagonal, and the last of its first cell.
  INLINE bool IsSeen(int key) const {
    const Mask& mask = p_.mask;
    const int head = (row_ * p_.kv_heads + kv_head_) * p_.group;
    const CellWord* strip = mask.cells.Line(mask.cells.IndexOf(head), key / kStripTokens);
    const auto sees = [&](int query) {
      const auto [some, full] = CellOf(strip, query >> mask.cell_shift);
      if (!some || full) return bool(some);
      if (p_.ids.data && Id(key) != Id(p_.kv_len + query)) return false;
      if (mask.bits.data) {
        const uint16_t* bits = mask.bits.Line(mask.bits.IndexOf(head), query / kQueriesPerWord);
        if (!(bits[key] >> query % kQueriesPerWord & 1)) return false;
      }
      const MaskPlace at{query, key, mask.ranges.IndexOf(head), mask.blocks.IndexOf(head)};
      return bool(AllowedKeys<1>(mask, at, [](int keys) { return BitsBelow(keys); }) & 1);
    };
    if (sees(min(max(key - shift_, 0), queries_ - 1))) return true;
    const int cell = FirstCellFrom([&](int i) { return WordOf(strip, i).some; }, 0,
                                   ((queries_ - 1) >> mask.cell_shift) + 1);
    return sees(min((cell + 1) << mask.cell_shift, queries_) - 1);
  }

  // Weighted by the inverse of its length, so that no outlier can drag the centre far.
  INLINE void Add(const uint4& word) {
    const float square = SumOfGroup<kLanes>(Dot(word, word));
    if (!(square > 1e-30f && square < Infinity())) return;
    const float weight = rsqrtf(square);
    float features[8];
    Widen(word, features);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums_[i] += weight * features[i];
    sums_[kWeight] += weight, sums_[kCount] += 1;
  }

  INLINE void SumOverTeam() {
    __shared__ float of_warps[kWarps][kSums][kLanes];
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
#pragma unroll
      for (int bit = kLanes; bit < 32; bit *= 2) sums_[i] += __shfl_xor_sync(~0u, sums_[i], bit);
      if (kWarps > 1 && Lane() < kLanes) of_warps[threadIdx.x / 32][i][lane_] = sums_[i];
    }
    kWarps > 1 ? __syncthreads() : __syncwarp();
    if (threadIdx.x >= 32) return;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) sums_[i] += of_warps[warp][i][lane_];
    }
  }

  const Params& p_;
  const int row_, sequence_, kv_head_, lane_ = threadIdx.x % kLanes;
  int first_, keys_, queries_, shift_;
  float sums_[kSums] = {};
};

// The used sequences of all rows come first, and the lanes weed out the spare ones.
template <int kThreads>
INLINE void FindCentresInTeams(const Params& p, int block) {
  const int heads = p.rows * p.kv_heads, count = heads * p.sequences.per_row;
  const int teams = p.centre_blocks * (kPassThreads / kThreads);
  for (int first = block * (kPassThreads / kThreads) + threadIdx.x / kThreads; first < count;
       first += 32 * teams) {
    const int own = first + Lane() * teams;
    const bool is_used =
        own < count && p.sequences.Get(own % heads / p.kv_heads, own / heads, kQuerySide).length;
    for (uint32_t used = __ballot_sync(~0u, is_used); used; used &= used - 1) {
      const int index = first + (__ffs(used) - 1) * teams;
      Centre<kThreads>(p, index % heads / p.kv_heads, index / heads, index % p.kv_heads).Find();
    }
  }
}

// Blocks would take too long over thousands of heads, one after another.
INLINE void FindCentres(const Params& p, int block) {
  p.rows* p.kv_heads > 4 * p.centre_blocks ? FindCentresInTeams<32>(p, block)
                                           : FindCentresInTeams<kPassThreads>(p, block);
}

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_KERNELS_SM90_BACKWARD_CENTRES_CUH_
