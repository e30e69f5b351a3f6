// A warpgroup that owns a share of an item, and sums the logits' gradient in its registers.
#pragma once

#include "xla_ffi/kernels/attention/band.cuh"
#include "xla_ffi/kernels/attention/softmax.cuh"
#include "xla_ffi/kernels/sm90/dbias/shared.cuh"

namespace jax_fattn::hopper::dbias {

class Consumer {
  using Logits = float[kOwnKeys / 2];

 public:
  INLINE Consumer(const Params& p, Shared& shared, int warpgroup)
      : p_(p), shared_(shared), warpgroup_(warpgroup), states_(shared) {}

  INLINE void Sum(const Item& item) {
    Logits sums = {};
    bool has_bias = false;
    while (true) {
      states_.steps.WaitUntilFull();
      const Step& step = shared_.steps[states_.steps.stage()];
      const uint32_t flags = ReadAsWarp(step.header.flags);
      if (!flags) break;
      const uint32_t own = flags >> 8 * warpgroup_ & 0xff;
      own ? Add(item, step, own, sums) : LetPass();
      FinishLoads(), states_.steps.Release(), has_bias = true;
    }
    states_.steps.Release();
    if (has_bias) states_.bias.WaitUntilFull(), states_.bias.Release();
    Store(item, sums);
    __syncwarp();
  }

 private:
  INLINE void LetPass() {
    for (int i = 0; i < CeilDiv(kHeadSize, kPanelWidth) + CeilDiv(kValueSize, kPanelWidth); ++i)
      states_.panels.WaitUntilFull(), states_.panels.Release();
  }

  template <int kSize>
  INLINE void StartDots(Logits& dots) const {
    auto at = states_.panels;
#pragma unroll
    for (int i = 0; i < CeilDiv(kSize, kPanelWidth); ++i) at.WaitUntilFull(), at.Advance();
    auto next = states_.panels;
    WgmmaFence();
#pragma unroll
    for (int i = 0; i < kSize / 16; ++i) {
      const SmemDescriptor queries =
          shared_.of_queries[next.stage()].From(FirstQueryOf(warpgroup_));
      Wgmma<Element, kByColumns>(
          dots, queries.Columns(i % 4),
          shared_.of_keys[next.stage()].From(FirstKeyOf(warpgroup_)).Columns(i % 4), i > 0);
      if (i % 4 == 3) next.Advance();
    }
    WgmmaCommit();
  }

  template <int kSize>
  INLINE void FinishDots(Logits& dots) {
    WgmmaWait<0>(dots);
#pragma unroll
    for (int i = 0; i < CeilDiv(kSize, kPanelWidth); ++i) states_.panels.Release();
  }

  INLINE void Add(const Item& item, const Step& step, uint32_t flags, Logits& sums) {
    Logits P, dP;
    StartDots<kHeadSize>(P);
    const int query = FirstQueryOf(warpgroup_), key = FirstKeyOf(warpgroup_);
    QueryScalars scalars[2];
    ReadScalars(SharedAddress(step.scalars, query + threadIdx.x / 32 % 4 * 16), scalars);
    const bool is_partial = flags != kSeesSome;
    uint32_t visible[2];
    if (is_partial) FindVisible(step, flags, visible);
    const Alibi alibi = kHasSlopes ? ReadAsWarp(step.header.alibi) : Alibi{};
    FinishDots<kHeadSize>(P);

    // Four warpgroups have no registers to spare, and hide each other's waits.
    if (kWarpgroups < 4) StartDots<kValueSize>(dP);
    states_.bias.WaitUntilFull();
    MakeLogits(P, Score(p_.score), shared_.bias[warpgroup_], SharedAddress(step.kept_keys, key),
               alibi.slope, alibi.distance + query - key + QueryOfLane(0) - ColumnOfLane(0));
    if (is_partial) HideOtherColumns(P, visible);
    Exponentiate(P, scalars);
    if (kWarpgroups == 4) Pin(P), StartDots<kValueSize>(dP);
    FinishDots<kValueSize>(dP);

    // What is hidden may have overflowed, and zero times that is NaN.
    if (is_partial) HideOtherColumns(dP, visible, 0);
    DropoutWords<kOwnKeys> words;
    if (kHasDropout) words.Find(ReadAsWarp(step.header.seeds), item.query + query, item.key + key);
#pragma unroll
    for (int j = 0; j < kOwnKeys / 4; ++j) {
      const uint32_t word = kHasDropout ? words.OfColumn(j) : 0;
#pragma unroll
      for (int second = 0; second < 2; ++second) {
        const int i = ElementOf(second, j);
        const bool is_kept = !kHasDropout || p_.dropout.Keeps(words.of_queries[second], word);
        sums[i] += P[i] * LessDelta(p_.dropout, is_kept, dP[i], scalars[second].delta);
      }
    }
  }

  // Reads the scalars of the warp's sixteen queries. As a fragment, so that the warp reads them as
  // one.
  INLINE static void ReadScalars(uint32_t address, QueryScalars (&scalars)[2]) {
    uint32_t words[4];
    Ldmatrix(address + Lane() % 16 * sizeof(QueryScalars), words);
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const auto field = [&](int i) {
        return __shfl_sync(~0u, __uint_as_float(words[second]), i, 4);
      };
      scalars[second] = {field(0), field(1), field(2), 0};
    }
  }

  INLINE static void Exponentiate(Logits& logits, const QueryScalars (&scalars)[2]) {
    const auto is_huge = [](float x) { return fabsf(x) > kHugeLse && x < Infinity(); };
    float offsets[] = {-scalars[0].lse * kLog2E, -scalars[1].lse * kLog2E};
    if (__any_sync(~0u, is_huge(scalars[0].lse) || is_huge(scalars[1].lse))) {
#pragma unroll
      for (int i = 0; i < kOwnKeys / 2; ++i)
        logits[i] = LessLse<true>(logits[i], 1, scalars[i / 2 % 2].lse);
      offsets[0] = scalars[0].log2_remainder, offsets[1] = scalars[1].log2_remainder;
    }
#pragma unroll
    for (int i = 0; i < kOwnKeys / 2; ++i)
      logits[i] = Exp2(fmaf(logits[i], kLog2E, offsets[i / 2 % 2]));
  }

  INLINE void FindVisible(const Step& step, uint32_t flags, uint32_t (&visible)[2]) const {
    visible[0] = visible[1] = ~0u;
    const int first = FirstQueryOf(warpgroup_), key = FirstKeyOf(warpgroup_);
    if (kHasBits && flags & kAsksBits) {
      const int line = first / kQueriesPerWord + threadIdx.x / 32 % 4;
      ReadMaskBits<kOwnKeys>(SharedAddress(step.bits, line) + 2 * key, visible);
    }
    const auto [edges, queries, keys] = ReadAsWarp(step.header.bounds);
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int query = first + QueryOfLane(second);
      visible[second] &=
          VisibleColumns(edges.From(0, key).KeysOf(query), query < queries ? keys - key : 0);
    }
  }

  INLINE void Store(const Item& item, const Logits& sums) const {
    const int matrix = p_.dbias.IndexOf(p_.sharing.HeadOf(item.matrix, 0));
    const int key = item.key + FirstKeyOf(warpgroup_), words = CeilDiv(p_.kv_len - key, 8);
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int query = item.query + FirstQueryOf(warpgroup_) + QueryOfLane(second);
      char* const line = const_cast<char*>(p_.dbias.Line(matrix, item.split * p_.q_len + query));
      if (kIsWide<Bias> || p_.is_dbias_wide) {
        StoreWideRow(sums, second, 1, reinterpret_cast<float*>(line) + key, query < p_.q_len,
                     words);
      } else {
        StoreRow<Bias, /*kMayBeShort=*/true>(
            sums, second, 1, reinterpret_cast<uint4*>(line) + key / 8, query < p_.q_len, words);
      }
    }
  }

  const Params& p_;
  Shared& shared_;
  const int warpgroup_;
  PipelineStates states_;
};

}  // namespace jax_fattn::hopper::dbias
