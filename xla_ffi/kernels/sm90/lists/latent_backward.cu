// The backward over lists of single keys of a latent. Two warpgroups make P and dS, and keep half
// of dquery each. A third adds the keys' gradients to memory while those two go on to the next
// tile. Its additions bound the kernel, so one stage will do.
#include "xla_ffi/kernels/sm90/lists/key_sums.cuh"
#include "xla_ffi/kernels/sm90/lists/latent.cuh"

namespace jax_fattn::hopper::lists {
namespace {

// The second has the tail of dquery too.
constexpr int kFirstRegisters = 192, kSecondRegisters = kHasTail ? 224 : 192;
constexpr int kAdderRegisters = 504 - kFirstRegisters - kSecondRegisters;

// Two warpgroups meet at each of the first three.
enum Barrier { kBothHalves, kDSIsReady, kDSIsFree, kOneHalf };
constexpr int kTwoWarpgroups = 256;

struct Shared {
  Tiles<1, kRows, kHeadSize> query, key;
  Tiles<1, kRows, kValueSize> dout;
  Tiles<1, kRows, kRows> P, dS;
};
static_assert(sizeof(Shared) <= kLatentSharedBytes);

template <int kHalf>
class QueryGradient {
  static constexpr bool kOwnsTail = kHalf && kHasTail;
  static constexpr int kHalfPanels = kValuePanels / 2, kFirstPanel = kHalf * kHalfPanels;

 public:
  INLINE QueryGradient(const Params& p, Shared& shared, int number)
      : p_(p), shared_(shared), item_(p, number) {}

  INLINE void Run() {
    int tiles_left = item_.Tiles(p_);
    const int32_t* list = item_.List(p_);
    uint32_t next[4];
    LoadIf(true, list + FirstGatheredRow(), next), GatherQueries(), GatherKeys(next);
    const Score score = ScoreOfPair(p_, item_.pair);
    QueryScalars rows[2] = {{Infinity()}, {Infinity()}};
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int row = RowOfLane(second);
      if (row < item_.Heads(p_)) rows[second] = p_.scalars[item_.Vector(p_, row)];
    }
    float dquery[kValueSize / 4] = {}, tail[kPanelWidth / 2] = {};
#pragma unroll 1
    for (bool is_first = true; tiles_left-- > 0; is_first = false, list += kRows) {
      const Entries entries(list);
      CpAsyncWaitAll(), FenceProxyAsync(), Meet();
      MakeDS(score, rows, entries, /*awaits_adder=*/!is_first);
      LoadIf(tiles_left > 0, list + kRows + FirstGatheredRow(), next);
      WgmmaFence();
      MultiplyByQuery<kRows>(dquery, shared_.dS[0].From(0), shared_.key[0].From(0, kFirstPanel));
      if (kOwnsTail)
        MultiplyByQuery<kRows>(tail, shared_.dS[0].From(0), shared_.key[0].From(0, kValuePanels));
      WgmmaCommit();
      kOwnsTail ? WgmmaWait<0>(dquery, tail) : WgmmaWait<0>(dquery);
      BarSync(kOneHalf + kHalf, 128);
      if (tiles_left > 0) GatherKeys(next);
    }
    Store(dquery, kFirstPanel);
    if (kOwnsTail) Store(tail, kValuePanels);
    if (!kHalf) BarSync(kDSIsFree, kTwoWarpgroups);
    Meet();
  }

 private:
  INLINE static void Meet() { BarSync(kBothHalves, kTwoWarpgroups); }

  // Each half copies the panels of its own features.
  template <int kSize>
  INLINE static void Copy(const Tile<kRows, kSize>& tile, int row, const char* vector,
                          bool exists) {
    constexpr int kPanels = kHalfPanels + (kOwnsTail && kSize > kValueSize);
    CopyRow<kSize, kFirstPanel, kPanels>(tile, row, vector, exists);
  }

  INLINE void GatherQueries() const {
#pragma unroll
    for (int row = FirstGatheredRow(), i = 0; i < 4; ++i, ++row) {
      const bool exists = row < item_.Heads(p_);
      Copy(shared_.query[0], row, p_.query + item_.Vector(p_, row) * (2 * kHeadSize), exists);
      Copy(shared_.dout[0], row, p_.dout + item_.Vector(p_, row) * (2 * kValueSize), exists);
    }
  }

  INLINE void GatherKeys(const uint32_t (&indices)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Copy(shared_.key[0], FirstGatheredRow() + i, KeyAt(p_, item_.Keys(p_), indices[i]),
           int(indices[i]) >= 0);
    }
  }

  INLINE void MakeDS(const Score& score, const QueryScalars (&rows)[2], const Entries& entries,
                     bool awaits_adder) const {
    Dots dots;
    const auto hide = [&](Dots& x, float hidden) { entries.HideAbsent(x, hidden); };
    if constexpr (kHalf) {
      StartDots<kValueSize>(dots, shared_.dout[0].From(0), shared_.key[0].From(0));
      WgmmaWait<0>(dots), Meet();
      PutDS(dots, score, rows, hide, shared_.P[0], shared_.dS[0]);
      BarArrive(kDSIsReady, kTwoWarpgroups);
    } else {
      StartDots<kHeadSize>(dots, shared_.query[0].From(0), shared_.key[0].From(0));
      WgmmaWait<0>(dots);
      const Probabilities probabilities(dots, score, rows, hide);
      if (awaits_adder) BarSync(kDSIsFree, kTwoWarpgroups);
      probabilities.Put(shared_.P[0], shared_.dS[0]), Meet();
    }
    Meet();
  }

  template <int kCount>
  INLINE void Store(const float (&dquery)[kCount], int panel) const {
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int64_t word = item_.Vector(p_, RowOfLane(second)) * (kHeadSize / 8) + 8 * panel;
      StoreRow<Element>(dquery, second, LastFactor(p_, item_.pair),
                        reinterpret_cast<uint4*>(p_.dquery) + word,
                        RowOfLane(second) < item_.Heads(p_), kCount / 4);
    }
  }

  const Params& p_;
  Shared& shared_;
  const Item item_;
};

class KeyGradient {
  using Panel = float[kPanelWidth / 2];

 public:
  INLINE KeyGradient(const Params& p, Shared& shared, int number)
      : p_(p), shared_(shared), item_(p, number) {}

  INLINE void Run() {
    const int tiles = item_.Tiles(p_);
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      const SumRows rows = RowsOf(tile);
      BarSync(kDSIsReady, kTwoWarpgroups);
      Panel sum;
      Start</*kIsOfValue=*/!kHasTail>(sum, LatentTile::kPanels - 1);
#pragma unroll 1
      for (int panel = LatentTile::kPanels - 1; panel > 0; --panel) {
        WgmmaWait<0>(sum);
        const Lines<kPanelWidth> lines(sum);
        Start</*kIsOfValue=*/true>(sum, panel - 1);
        lines.AddTo(rows, panel * kPanelWidth, /*is_slot=*/kIsOrdered);
      }
      WgmmaWait<0>(sum), BarArrive(kDSIsFree, kTwoWarpgroups);
      Lines<kPanelWidth>(sum).AddTo(rows, 0, /*is_slot=*/kIsOrdered);
    }
  }

 private:
  INLINE SumRows RowsOf(int tile) const {
    const int64_t place = int64_t{item_.pair - p_.first_pair} * p_.chunk_entries() +
                          (item_.token - p_.first_token) * p_.count + tile * kRows;
    SumRows rows{kIsOrdered ? p_.slots + (place * p_.units.value + item_.unit) * kSumWidth
                            : SumOf(p_, item_.pair, 0)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = __ldg(item_.List(p_) + tile * kRows + RowOfLine(i));
      rows.numbers[i] = kIsOrdered && key >= 0 ? RowOfLine(i) * p_.units.value : key;
    }
    return rows;
  }

  template <bool kIsOfValue>
  INLINE void Start(Panel& sum, int panel) const {
    WgmmaFence();
    MultiplyByKey(sum, shared_.dS[0].From(0), shared_.query[0].From(0, panel), /*adds=*/false);
    if (kIsOfValue) MultiplyByKey(sum, shared_.P[0].From(0), shared_.dout[0].From(0, panel));
    WgmmaCommit();
  }

  const Params& p_;
  Shared& shared_;
  const Item item_;
};

template <typename Role>
INLINE void RunItems(const Params& p, Shared& shared) {
#pragma unroll 1
  for (int number = blockIdx.x; number < ItemCount(p); number += gridDim.x)
    Role(p, shared, number).Run();
}

}  // namespace

// Blocks never wait for each other, and inside one every role counts the tiles of the same items.
KERNEL(kLatentThreads, 1) hopper_latent_backward(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (const int warpgroup = Uniform(threadIdx.x / 128); warpgroup == 0) {
    SetMaxNRegInc<kFirstRegisters>(), RunItems<QueryGradient<0>>(p, shared);
  } else if (warpgroup == 1) {
    SetMaxNRegInc<kSecondRegisters>(), RunItems<QueryGradient<1>>(p, shared);
  } else {
    SetMaxNRegDec<kAdderRegisters>(), RunItems<KeyGradient>(p, shared);
  }
}

KERNEL(kPassThreads, 4) hopper_lists_sum_slots(const __grid_constant__ Params p) {
  if (kIsOrdered) SumSlots<1>(p);
}

KERNEL(kPassThreads, 4) hopper_lists_finish_keys(const __grid_constant__ Params p) {
  FinishKeys(p);
}

}  // namespace jax_fattn::hopper::lists
