// The warp that finds the heads which see some of an item, 32 at a time, and loads their tiles.
#pragma once

#include "xla_ffi/kernels/common/mma.cuh"
#include "xla_ffi/kernels/sm90/dbias/shared.cuh"

namespace jax_fattn::hopper::dbias {

class Producer {
 public:
  INLINE Producer(const MainParams& params, Shared& shared)
      : params_(params), p_(params.p), shared_(shared), states_(shared) {}

  INLINE void Load(const Item& item) {
    const int most = p_.splits.RoundedUp(p_.sharing.members);
    const int end = min((item.split + 1) * most, p_.sharing.members);
    bool is_first = true;
    for (int first = item.split * most; first < end; first += 32) {
      const int own_head = p_.sharing.HeadOf(item.matrix, min(first + Lane(), end - 1));
      const Header own = HeaderOf(item, own_head);
      uint32_t wanted = __ballot_sync(~0u, own.flags) & BitsBelow(end - first);
      for (; wanted; wanted &= wanted - 1, is_first = false) {
        const int lane = __ffs(wanted) - 1, head = __shfl_sync(~0u, own_head, lane);
        const int queries = __shfl_sync(~0u, own.bounds.queries, lane);
        const int keys = __shfl_sync(~0u, own.bounds.keys, lane);
        states_.steps.WaitUntilEmpty();
        CopyToStep(item, head, queries, keys);
        Announce(own, Lane() == lane);
        LoadPanels<kHeadSize>(params_.query, params_.key, item, head, queries, keys);
        LoadPanels<kValueSize>(params_.dout, params_.value, item, head, queries, keys);
        // Last, because the previous item holds on to its bias until it ends.
        if (is_first) LoadBias(item, head);
      }
    }
    states_.steps.WaitUntilEmpty();
    Announce({}, Lane() == 0);
  }

 private:
  INLINE Header HeaderOf(const Item& item, int head) const {
    const Sequences& all = p_.sequences;
    const int row = p_.heads.Quotient(head), ahead = item.query - item.key;
    const Extent queries = all.Get(row, 0, kQuerySide), keys = all.Get(row, 0, kKeySide);
    Header header{{all.EdgesOf(row, queries.length, keys.length).From(item.query, item.key),
                   min(int(queries.length) - item.query, kQueryTile),
                   min(int(keys.length) - item.key, kKeyTile)},
                  kHasDropout ? p_.dropout.seeds[head] : Seeds{},
                  {ahead + p_.score.Shift(queries, keys), kHasSlopes ? p_.score.slopes[head] : 0},
                  0};
#pragma unroll
    for (int i = 0; i < kWarpgroups; ++i)
      header.flags |= FlagsOf(item, head, header.bounds, i) << 8 * i;
    return header;
  }

  INLINE uint32_t FlagsOf(const Item& item, int head, const TileBounds& bounds,
                          int warpgroup) const {
    const int query = FirstQueryOf(warpgroup), key = FirstKeyOf(warpgroup);
    const int queries = min(bounds.queries - query, kStripTokens),
              keys = min(bounds.keys - key, kOwnKeys);
    const Edges own = bounds.edges.From(query, key);
    if (queries <= 0 || keys <= 0 || own.HideAll(queries, keys)) return 0;
    const bool is_cut =
        queries < kStripTokens || keys < kOwnKeys || own.HideSome(queries, kOwnKeys);
    const uint32_t flags = kSeesSome | is_cut * kCutsEdges;
    if (!kHasMask) return flags;
    const Mask& mask = p_.mask;
    const auto [some, full] =
        CellOf(mask.cells.Line(mask.cells.IndexOf(head), (item.query + query) >> kStripShift),
               (item.key + key) >> mask.cell_shift);
    return some ? flags | (kHasBits && !full ? kAsksBits : 0) : 0;
  }

  INLINE void CopyToStep(const Item& item, int head, int queries, int keys) const {
    Step& step = shared_.steps[states_.steps.stage()];
    const QueryScalars* scalars = p_.scalars + int64_t{head} * p_.q_len + item.query;
#pragma unroll
    for (int i = Lane(); i < kQueryTile; i += 32)
      CpAsyncIf<sizeof(QueryScalars)>(i < queries, SharedAddress(step.scalars + i), scalars + i);
    const int key = Lane() % 16 * 8;
    const auto copy = [&](uint16_t* to, const Matrices<uint16_t>& all, int index, int line) {
      CpAsyncIf<16>(key < keys, SharedAddress(to + key), all.Line(index, line) + item.key + key);
    };
    if (kHasKeptKeys && Lane() < 16)
      copy(step.kept_keys, p_.score.kept_keys, p_.score.kept_keys.IndexOf(head), 0);
    if constexpr (kHasBits) {
      const int index = p_.mask.bits.IndexOf(head);
#pragma unroll
      for (int line = Lane() / 16; line < kQueryTile / kQueriesPerWord; line += 2)
        copy(step.bits[line], p_.mask.bits, index, item.query / kQueriesPerWord + line);
    }
  }

  // Every lane arrives once its copies have landed, and one more time for the header.
  INLINE void Announce(const Header& header, bool speaks) {
    Mbarrier full = states_.steps.full();
    if (speaks) shared_.steps[states_.steps.stage()].header = header, full.ArriveExpectTx(0);
    full.ArriveAfterCpAsync();
    states_.steps.Advance();
  }

  template <int kSize>
  INLINE void LoadPanels(const TensorMap& of_queries, const TensorMap& of_keys, const Item& item,
                         int head, int queries, int keys) {
    const int row = p_.heads.Quotient(head), in_row = p_.heads.Remainder(head);
#pragma unroll
    for (int feature = 0; feature < kSize; feature += kPanelWidth) {
      Mbarrier full = states_.panels.full();
      states_.panels.WaitUntilEmpty();
      if (ElectSync()) {
        const int stage = states_.panels.stage();
        full.ArriveExpectTx(shared_.of_queries.kStageBytes + shared_.of_keys.kStageBytes);
        TmaLoadPanel(shared_.of_queries[stage].RowAddress(0), of_queries, feature, in_row,
                     row * p_.q_len + item.query, queries, full);
        TmaLoadPanel(shared_.of_keys[stage].RowAddress(0), of_keys, feature,
                     p_.group.Quotient(in_row), row * p_.kv_len + item.key, keys, full);
      }
      states_.panels.Advance();
    }
  }

  INLINE void LoadBias(const Item& item, int head) {
    constexpr int kPanels = decltype(shared_.bias[0])::kPanels;
    const int matrix = p_.score.bias.IndexOf(head);
    Mbarrier full = states_.bias.full();
    states_.bias.WaitUntilEmpty();
    if (ElectSync()) {
      full.ArriveExpectTx(sizeof(Biases));
#pragma unroll
      for (int i = 0; i < kWarpgroups * kPanels; ++i) {
        TmaLoadMatrix(
            shared_.bias[i / kPanels].RowAddress(0, i % kPanels), params_.bias,
            (item.key + FirstKeyOf(i / kPanels)) * (kBytesOf<Bias> / 2) + i % kPanels * kPanelWidth,
            item.query + FirstQueryOf(i / kPanels), matrix, full);
      }
    }
    states_.bias.Advance();
  }

  const MainParams& params_;
  const Params& p_;
  Shared& shared_;
  PipelineStates states_;
};

}  // namespace jax_fattn::hopper::dbias
