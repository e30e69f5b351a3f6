// The forward over lists of single keys of a latent. One warpgroup holds the queries in registers
// and makes P. Each of two others sums half of the output's features, and gathers those of the
// keys.
#include "xla_ffi/kernels/sm90/lists/latent_weights.cuh"

namespace jax_fattn::hopper::lists {
namespace {

constexpr int kStages = 3, kScorerRegisters = 184, kSummerRegisters = 160;
constexpr int kHalfPanels = kValuePanels / 2;

// An item's queries pass through a stage, and then each tile of its keys does.
struct Shared {
  Tiles<kStages, kRows, kValueSize + kPanelWidth> stages;  // P replaces the last panel.
  // The queries' last five steps of 16 features do not fit the scorer's registers.
  Tiles<1, kRows, kPanelWidth> last_steps;
  uint4 fifth_last_step[kRows / 8][2][8];
  // These rescale the sums before a tile is added. With queries come the last item's final ones.
  float2 factors[kStages][32];
  uint64_t barriers[3][kStages];
};
static_assert(sizeof(Shared) <= kLatentSharedBytes);

class Stage {
 public:
  INLINE explicit Stage(Shared& shared) : shared_(&shared) {}

  INLINE auto tile() const { return shared_->stages[number_]; }
  INLINE uint32_t factors() const {
    return SharedAddress(shared_->factors, number_) + threadIdx.x % 128 / 4 * sizeof(float2);
  }
  INLINE Mbarrier handed() const { return Barrier(0); }
  INLINE Mbarrier landed() const { return Barrier(1); }
  INLINE Mbarrier p_is_read() const { return Barrier(2); }  // This is by the first summer.

  INLINE void Await(Mbarrier barrier) const { barrier.Wait(phase_); }
  INLINE void Advance() {
    if (++number_ == kStages) number_ = 0, phase_ ^= 1;
  }

 private:
  INLINE Mbarrier Barrier(int kind) const {
    return Mbarrier(SharedAddress(shared_->barriers[kind], number_));
  }

  Shared* shared_;
  int number_ = 0;
  uint32_t phase_ = 0;
};

INLINE void PutFactors(uint32_t address, const float (&factors)[2]) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %3, 0; @p st.shared.v2.f32 [%0], {%1, %2}; }" ::"r"(address),
      "f"(factors[0]), "f"(factors[1]), "r"(Lane() % 4)
      : "memory");
}

INLINE void GetFactors(uint32_t address, float (&factors)[2]) {
  uint32_t words[2];
  LoadWord(address, words);
  factors[0] = __uint_as_float(words[0]), factors[1] = __uint_as_float(words[1]);
}

using Softmax = OnlineSoftmax<Element, kRows, kValueSize / 2>;

class Scorer {
  static constexpr int kBarrier = 1, kSteps = kHeadSize / 16, kHeldSteps = kSteps - 5;

 public:
  INLINE Scorer(const Params& p, Shared& shared) : p_(p), shared_(shared), stage_(shared) {}

  INLINE void Attend(int number) {
    const Item item(p_, number);
    const int tiles = item.Tiles(p_);
    const int32_t* list = item.List(p_);
    const Score score = ScoreOfPair(p_, item.pair);
    Softmax softmax;
    softmax.SetScales(score.scale(), score.scale());
    softmax.Restart();
    TakeQueries();
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, list += kRows) {
      const Entries entries(list);
      Softmax::Logits logits;
      MultiplyNextTile(logits);
      MakeLogits(score, logits), entries.HideAbsent(logits, -Infinity());
      Softmax::NarrowP P;
      Trial trial;
      float factors[2] = {1, 1};
      if (kFindsMax || __any_sync(~0u, softmax.MayFail(logits, trial))) {
        softmax.Exponentiate(logits, P, trial, factors);
      } else {
        softmax.Try(logits, P, trial), softmax.Accept(trial);
      }
      if (kHasTail) BarSync(kBarrier, 128);  // Another warp may still be multiplying it.
      PutFragments(stage_.tile(), P, 4 * kValuePanels), PutFactors(stage_.factors(), factors);
      if (kKeepsRemainders) softmax.AddRounded(P);
      if (IS_SET(FINDS_KEY_WEIGHTS)) KeepP(p_, tile, P, factors);
    }
    for (const auto& fragment : queries_) UseAfterLoop(fragment);
    Finish(Item(p_, number), softmax, score.scale(), tiles);
  }

 private:
  INLINE void TakeQueries() {
    stage_.Await(stage_.landed());
#pragma unroll
    for (int i = 0; i < kHeldSteps; ++i)
      Ldmatrix(stage_.tile().FragmentAddress(FirstRowOfWarp(), i), queries_[i]);
    uint32_t fifth_last[4], last[4][4];
    Ldmatrix(stage_.tile().FragmentAddress(FirstRowOfWarp(), kHeldSteps), fifth_last);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      Ldmatrix(stage_.tile().FragmentAddress(FirstRowOfWarp(), kHeldSteps + 1 + i), last[i]);
    const int eight_rows = FirstRowOfWarp() / 8 + Lane() / 8 % 2;
    Stmatrix(
        SharedAddress(shared_.fifth_last_step, eight_rows) + Lane() / 16 * 128 + Lane() % 8 * 16,
        fifth_last);
    PutFragments(shared_.last_steps[0], last);
    FinishLoads(), BarSync(kBarrier, 128);
  }

  // The last tile's P is handed over only when these products are issued. The summers' products
  // then fill the time of the softmax.
  INLINE void MultiplyNextTile(Softmax::Logits& logits) {
    const Stage last = stage_;
    stage_.Advance();
    stage_.Await(stage_.landed());
    FenceProxyAsync(), WgmmaFence();
    const SmemDescriptor keys = stage_.tile().From(0), rest = shared_.last_steps[0].From(0);
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (i < kHeldSteps) {
        Wgmma<Element, kByColumns>(logits, queries_[i % kHeldSteps], keys.Columns(i), i > 0);
      } else {
        const uint64_t query = i == kHeldSteps
                                   ? UnswizzledStep(SharedAddress(shared_.fifth_last_step))
                                   : rest.Columns(i - kHeldSteps - 1);
        Wgmma<Element, kByColumns>(logits, query, keys.Columns(i));
      }
    }
    WgmmaCommit(), last.handed().ArriveAsWarp<4>();
    WgmmaWait<0>(logits);
  }

  INLINE void Finish(const Item& item, const Softmax& softmax, float scale, int tiles) {
    float factors[2];
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int row = RowOfLane(second), head = item.pair * p_.group + kRows * item.unit + row;
      const bool exists = row < item.Heads(p_), speaks = exists && Lane() % 4 == 0;
      const Totals totals = softmax.Finish(second, scale, kKeepsRemainders);
      const float sink = p_.sinks && exists ? p_.sinks[head] : -Infinity();
      factors[second] = exists ? FactorOf(totals, sink) : 0;
      const int64_t scalar = item.Scalar(p_, row);
      StoreScalars<Element, kKeepsRemainders>(speaks, totals, p_.lse, p_.remainders, scalar);
      if (kFindsMax) StoreIf(speaks, p_.max_logits + scalar, totals.reference);
    }
    const Stage last = stage_;
    stage_.Advance(), stage_.Await(stage_.landed());
    PutFactors(stage_.factors(), factors), FenceProxyAsync();
    last.handed().ArriveAsWarp<4>();
    if (IS_SET(FINDS_KEY_WEIGHTS)) StoreKeyWeights(p_, item, tiles, {factors[0], factors[1]});
  }

  const Params& p_;
  Shared& shared_;
  Stage stage_;
  uint32_t queries_[kHeldSteps][4];
};

// It runs kStages ahead of its summer.
template <int kHalf>
class Gatherer {
 public:
  INLINE explicit Gatherer(const Params& p) : p_(p), number_(blockIdx.x) {}

  // Starts to load what the next copies need.
  INLINE void LookAhead() { LoadIf(tiles_left_ > 0, list_ + FirstGatheredRow(), indices_); }

  // The second half copies the tail too, once `await_tail` returns.
  template <typename Await>
  INLINE void Fill(const Stage& stage, const Await& await_tail) {
    const char* vectors[4];
    if (tiles_left_ > 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i) vectors[i] = KeyAt(p_, keys_, indices_[i]);
      list_ += kRows, --tiles_left_;
    } else if (number_ < ItemCount(p_)) {
      const Item item(p_, number_);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        indices_[i] = item.Heads(p_) - 1 - (FirstGatheredRow() + i);
        vectors[i] = p_.query + item.Vector(p_, FirstGatheredRow() + i) * (2 * kHeadSize);
      }
      list_ = item.List(p_), keys_ = item.Keys(p_), tiles_left_ = item.Tiles(p_);
      number_ += gridDim.x;
    } else {
      return stage.landed().ArriveAfterCpAsync();  // The last item's factors still need a stage.
    }
    Copy<kHalf * kHalfPanels, kHalfPanels>(stage, vectors);
    if (kHalf && kHasTail) await_tail(), Copy<kValuePanels, 1>(stage, vectors);
    stage.landed().ArriveAfterCpAsync();
  }

 private:
  template <int kFirstPanel, int kPanels>
  INLINE void Copy(const Stage& stage, const char* const (&vectors)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      CopyRow<kHeadSize, kFirstPanel, kPanels>(stage.tile(), FirstGatheredRow() + i, vectors[i],
                                               int(indices_[i]) >= 0);
    }
  }

  const Params& p_;
  int number_, tiles_left_ = 0;
  const int32_t* list_ = nullptr;
  const char* keys_ = nullptr;
  uint32_t indices_[4];
};

template <int kHalf>
class Summer {
  static constexpr int kBarrier = 2 + kHalf, kWords = kValueSize / 16;

 public:
  INLINE Summer(const Params& p, Shared& shared) : p_(p), stage_(shared), gatherer_(p) {
    Stage ahead = stage_;
#pragma unroll 1
    for (int i = 0; i < kStages; ++i, ahead.Advance())
      gatherer_.LookAhead(), gatherer_.Fill(ahead, [] {});
  }

  INLINE void Attend(int number) {
    Softmax::Sums out = {};
    const int tiles = Item(p_, number).Tiles(p_);
#pragma unroll 1
    for (int tile = -1; tile < tiles; ++tile, stage_.Advance()) {
      gatherer_.LookAhead();
      stage_.Await(stage_.handed());
      if (tile >= 0) AddValues(out);
      if (!kHalf && kHasTail) stage_.p_is_read().ArriveAsWarp();
      BarSync(kBarrier, 128);  // Every warp multiplies all the rows.
      gatherer_.Fill(stage_, [&] { stage_.Await(stage_.p_is_read()); });
    }
    const Item item(p_, number);
    float factors[2];
    GetFactors(stage_.factors(), factors);
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int64_t word = (2 * item.Vector(p_, RowOfLane(second)) + kHalf) * kWords;
      const bool exists = RowOfLane(second) < item.Heads(p_);
#pragma unroll
      for (int panel = 0; panel < kHalfPanels; ++panel) {
        StoreOutput<Element, kKeepsRemainders>(
            reinterpret_cast<const float (&)[kPanelWidth / 2]>(out[panel * kPanelWidth / 2]),
            second, factors[second], reinterpret_cast<uint4*>(p_.out) + word + 8 * panel,
            reinterpret_cast<uint2*>(p_.remainders.out) + word + 8 * panel, exists, 8);
        EndBasicBlock();
      }
    }
  }

 private:
  INLINE void AddValues(Softmax::Sums& out) const {
    float factors[2];
    GetFactors(stage_.factors(), factors);
    if (__any_sync(~0u, factors[0] != 1 || factors[1] != 1)) Softmax::Rescale(out, factors);
    const SmemDescriptor P = stage_.tile().From(0, kValuePanels);
    const SmemDescriptor values = stage_.tile().From(0, kHalf * kHalfPanels);
    WgmmaFence();
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i)
      Wgmma<Element, kColumnsByRows>(out, P.Columns(i), values.Rows(i));
    WgmmaCommit();
    WgmmaWait<0>(out);
  }

  const Params& p_;
  Stage stage_;
  Gatherer<kHalf> gatherer_;
};

template <typename Role>
INLINE void AttendAll(const Params& p, Shared& shared) {
  Role role(p, shared);
#pragma unroll 1
  for (int number = blockIdx.x; number < ItemCount(p); number += gridDim.x) role.Attend(number);
  CpAsyncWaitAll();
}

}  // namespace

// Blocks never wait for each other, and inside one every role counts the tiles of the same items.
// So no input can make it hang.
KERNEL(kLatentThreads, 1) hopper_latent_forward(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    Stage stage(shared);
    for (int i = 0; i < kStages; ++i, stage.Advance()) {
      stage.handed().Init(32), stage.landed().Init(256), stage.p_is_read().Init(4);
    }
  }
  __syncthreads();
  const int warpgroup = Uniform(threadIdx.x / 128);
  if (warpgroup == 0) {
    SetMaxNRegInc<kScorerRegisters>();
    AttendAll<Scorer>(p, shared);
  } else {
    SetMaxNRegDec<kSummerRegisters>();
    warpgroup == 1 ? AttendAll<Summer<0>>(p, shared) : AttendAll<Summer<1>>(p, shared);
  }
}

}  // namespace jax_fattn::hopper::lists
