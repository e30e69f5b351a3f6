// A warpgroup that owns a share of an item, and sums the logits' gradient in its registers.
#ifndef XLA_FFI_KERNELS_SM90_DBIAS_SUMMER_CUH_
#define XLA_FFI_KERNELS_SM90_DBIAS_SUMMER_CUH_

#include "xla_ffi/kernels/common/softmax.cuh"
#include "xla_ffi/kernels/sm90/dbias/shared.cuh"

namespace jax_fattn::hopper::dbias {

class Summer {
  using Logits = float[kOwnKeys / 2];

 public:
  INLINE Summer(const Params& p, Shared& shared, int warpgroup)
      : p_(p), shared_(shared), warpgroup_(warpgroup), at_(shared) {}

  INLINE void Sum(const Item& item) {
    Logits sums = {};
    bool has_bias = false;
    while (true) {
      at_.steps.WaitUntilFull();
      const Step& step = shared_.steps[at_.steps.slot()];
      const uint32_t flags = ReadAsWarp(step.header.flags);
      if (!flags) break;
      const uint32_t own = flags >> 8 * warpgroup_ & 0xff;
      own ? Add(item, step, own, sums) : LetPass();
      FinishLoads(), at_.steps.Release(), has_bias = true;
    }
    at_.steps.Release();
    if (has_bias) at_.bias.WaitUntilFull(), at_.bias.Release();
    Store(item, sums);
    __syncwarp();
  }

 private:
  INLINE void LetPass() {
    for (int i = 0; i < CeilDiv(kHeadSize, kPanelWidth) + CeilDiv(kValueSize, kPanelWidth); ++i)
      at_.panels.WaitUntilFull(), at_.panels.Release();
  }

  template <int kSize>
  INLINE void StartDots(Logits& dots) const {
    auto at = at_.panels;
#pragma unroll
    for (int i = 0; i < CeilDiv(kSize, kPanelWidth); ++i) at.WaitUntilFull(), at.Advance();
    auto next = at_.panels;
    BeginProducts();
#pragma unroll
    for (int i = 0; i < kSize / 16; ++i) {
      const Operand queries = shared_.of_queries[next.slot()].From(FirstQueryOf(warpgroup_));
      Multiply<Element, kByColumns>(
          dots, queries.Columns(i % 4),
          shared_.of_keys[next.slot()].From(FirstKeyOf(warpgroup_)).Columns(i % 4), i > 0);
      if (i % 4 == 3) next.Advance();
    }
    CommitProducts();
  }

  template <int kSize>
  INLINE void FinishDots(Logits& dots) {
    WaitForProducts<0>(dots);
#pragma unroll
    for (int i = 0; i < CeilDiv(kSize, kPanelWidth); ++i) at_.panels.Release();
  }

  INLINE void Add(const Item& item, const Step& step, uint32_t flags, Logits& sums) {
    Logits probs, dprobs;
    StartDots<kHeadSize>(probs);
    const int query = FirstQueryOf(warpgroup_), key = FirstKeyOf(warpgroup_);
    RowScalars scalars[2];
    ReadScalars(SharedAddress(step.scalars, query + threadIdx.x / 32 % 4 * 16), scalars);
    const bool is_partial = flags != kSeesSome;
    uint32_t visible[2];
    if (is_partial) FindVisible(step, flags, visible);
    const Alibi alibi = kHasSlopes ? ReadAsWarp(step.header.alibi) : Alibi{};
    FinishDots<kHeadSize>(probs);

    // Four warpgroups have no registers to spare, and hide each other's waits.
    if (kWarpgroups < 4) StartDots<kValueSize>(dprobs);
    at_.bias.WaitUntilFull();
    ScaleAndAdd(probs, p_.scale, shared_.bias[warpgroup_], SharedAddress(step.kept_keys, key),
                alibi.slope, alibi.distance + query - key + QueryOfLane(0) - ColumnOfLane(0));
    if (is_partial) HideOtherColumns(probs, visible);
    Exponentiate(probs, scalars);
    if (kWarpgroups == 4) Pin(probs), StartDots<kValueSize>(dprobs);
    FinishDots<kValueSize>(dprobs);

    // What is hidden may have overflowed, and zero times that is NaN.
    if (is_partial) HideOtherColumns(dprobs, visible, 0);
    DropoutWords<kOwnKeys> words;
    if (kHasDropout) words.Find(ReadAsWarp(step.header.seeds), item.query + query, item.key + key);
#pragma unroll
    for (int j = 0; j < kOwnKeys / 4; ++j) {
      const uint32_t word = kHasDropout ? words.OfColumn(j) : 0;
#pragma unroll
      for (int second = 0; second < 2; ++second) {
        const int i = ElementOf(second, j);
        const bool is_kept = !kHasDropout || p_.terms.Keeps(words.of_queries[second], word);
        const float factor = kHasDropout ? p_.terms.kept_factor : 1;
        sums[i] += probs[i] * fmaf(is_kept ? dprobs[i] : 0, factor, -scalars[second].delta);
      }
    }
  }

  // Of the warp's sixteen queries. As a fragment, so that the warp reads them as one.
  INLINE static void ReadScalars(uint32_t address, RowScalars (&scalars)[2]) {
    uint32_t words[4];
    LoadFragment(address + Lane() % 16 * sizeof(RowScalars), words);
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const auto field = [&](int i) {
        return __shfl_sync(~0u, __uint_as_float(words[second]), i, 4);
      };
      scalars[second] = {field(0), field(1), field(2), 0};
    }
  }

  INLINE static void Exponentiate(Logits& logits, const RowScalars (&scalars)[2]) {
    const auto is_huge = [](float x) { return fabsf(x) > kHugeResidual && x < Infinity(); };
    float offsets[] = {-scalars[0].residual * kLog2E, -scalars[1].residual * kLog2E};
    if (__any_sync(~0u, is_huge(scalars[0].residual) || is_huge(scalars[1].residual))) {
#pragma unroll
      for (int i = 0; i < kOwnKeys / 2; ++i)
        logits[i] = LessResidual<true>(logits[i], 1, scalars[i / 2 % 2].residual);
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
    const Edges edges = ReadAsWarp(step.header.edges);
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int query = first + QueryOfLane(second);
      const int end = query < edges.queries ? min(query + edges.highest + 1, edges.keys) : 0;
      visible[second] &=
          ColumnsBefore<128>(end - key) & ~ColumnsBefore<128>(query + edges.lowest - key);
    }
  }

  INLINE void Store(const Item& item, const Logits& sums) const {
    const int matrix = p_.dbias.IndexOf(p_.sharing.HeadOf(item.matrix, 0));
    const int key = item.key + FirstKeyOf(warpgroup_), words = CeilDiv(p_.kv_len - key, 8);
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int query = item.query + FirstQueryOf(warpgroup_) + QueryOfLane(second);
      char* const line = const_cast<char*>(p_.dbias.Line(matrix, item.part * p_.q_len + query));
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
  Cursors at_;
};

}  // namespace jax_fattn::hopper::dbias

#endif  // XLA_FFI_KERNELS_SM90_DBIAS_SUMMER_CUH_
