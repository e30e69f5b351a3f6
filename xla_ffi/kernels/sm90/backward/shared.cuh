// The main kernel's shared memory: pipelines of stages through which its warps hand on work.
#pragma once

#include "xla_ffi/kernels/attention/mask.cuh"
#include "xla_ffi/kernels/sm90/backward/variant.cuh"
#include "xla_ffi/kernels/sm90/pipeline.cuh"
#include "xla_ffi/kernels/sm90/term_prefetch.cuh"
#include "xla_ffi/kernels/sm90/tile.cuh"

namespace jax_fattn::hopper::backward {

inline constexpr int kHalfTile = 64;  // The keys of one warpgroup. A tile has one or two halves.

// How much of a tile of queries sees half a tile of keys. All parts but the last cut its edges.
enum Coverage : int { kNothing, kPartial, kPartialByIds, kPartialByMask, kOnlyByMask, kAll };

// Where a step stands among those of its tile of queries, if one block takes them all.
struct alignas(4) Visit {
  uint16_t tile;  // It counts over the group's heads.
  bool is_first, is_last;
};

// One tile of queries of one head, against the keys of the current item.
struct Step {
  TileBounds bounds;
  int32_t coverage[2];
  int32_t first_query;  // It is counted over all rows.
  int32_t head;
#if STORES_DBIAS || OWNS_ROWS
  int32_t row, first_key;
#endif
#if OWNS_ROWS
  Visit visit;
#endif
};

// What a mask adds to a step that asks it.
struct alignas(128) MaskedStep {
  uint16_t bits[kQueryTile / kQueriesPerWord][kKeyTile];
  MaskPlace place;
};

struct ItemHeader {
  int32_t steps;  // It is negative when the queue is empty.
  int32_t row, kv_head, first_key, keys, slot;
};

// A bias's tile is in 16-bit words, as the TMA copies it. A bias of one line still fills the
// swizzle's eight.
inline constexpr int kBiasRows = kBiasHasLines ? kQueryTile : 8;
using BiasTile = Tile<kBiasRows, kKeyTile * kBytesOf<Bias> / 2>;

struct Stages {
  int keys, queries, dS, bias;
  int own_douts;  // Only slices have these. Else dout comes with the queries.

  constexpr int douts() const { return kIsSliced ? own_douts : queries; }

  constexpr bool Fit() const {
    constexpr int kHeadRow = Tile<1, kHeadSize>::kBytes, kValueRow = Tile<1, kValueSize>::kBytes;
    constexpr int kListsAndBarriers = 3584, kOfKeptKeys = 512, kOfLongerSteps = 256;
    constexpr int kRest = kListsAndBarriers + kOfKeptKeys * kHasKeptKeys +
                          sizeof(PrefetchedWords) * kHasScoreMod +
                          kOfLongerSteps * (IS_SET(STORES_DBIAS) || kOwnsRows);
    constexpr int kOfQueries =
        kQueryTile * (kHeadRow + sizeof(Offsets) + kHasDropout * sizeof(DropRecord)) +
        kHasMask * sizeof(MaskedStep);
    return keys * kKeyTile * (kHeadRow + !kKeysAreValues * kValueRow) + queries * kOfQueries +
               douts() * kQueryTile * kValueRow + dS * kKeyTile * kRowBytes +
               bias * BiasTile::kBytes + kIsSliced * kKeyTile * kQueryTile * sizeof(float) + kRest +
               !kHasMask * sizeof(MaskedStep) <=
           kMainSharedBytes;
  }
};

// The exchange takes a stage from dout, which a step frees earlier than its queries.
constexpr Stages MostStagesOfSlices() {
  constexpr Stages kChoices[] = {
      {1, 2, 2, 2, 2}, {1, 2, 2, 2, 1}, {1, 2, 2, 1, 1}, {1, 1, 2, 1, 1}};
  for (const Stages& stages : kChoices) {
    if (stages.Fit()) return stages;
  }
  return {};
}

// Gives as many stages as fit, by the panels of a key and a value, and fewer where a bias or
// dropout needs the room.
constexpr Stages MostStages() {
  constexpr Stages kByPanels[] = {{},           {},           {2, 5, 4, 3},
                                  {1, 4, 3, 3}, {1, 3, 3, 3}, {1, 2, 3, 2},
                                  {1, 3, 3, 3}, {1, 2, 3, 2}, {1, 2, 3, 2}};
  constexpr Stages kLimits[] = {{2, 5, 4, 3}, {2, 4, 3, 3}, {2, 3, 3, 3},
                                {2, 3, 3, 2}, {2, 3, 2, 2}, {1, 2, 3, 2},
                                {1, 2, 3, 1}, {1, 2, 2, 1}, {1, 1, 2, 1}};
  // An item of a few steps would wait for a lone stage of keys as long as it computes.
  constexpr Stages kForFewSteps = {2, 2, 1, 1};
  const bool has_few_steps = IS_SET(HAS_ONE_STEP) || kOwnsRows;
  if (has_few_steps && kDivision == kQueriesApart && kSizes.panels() > 2 && kForFewSteps.Fit())
    return kForFewSteps;
  const Stages most = kByPanels[kSizes.panels()];
  const auto least = [](int a, int b) { return a < b ? a : b; };
  for (const Stages& limit : kLimits) {
    const Stages stages{least(most.keys, limit.keys), least(most.queries, limit.queries),
                        least(most.dS, limit.dS), least(most.bias, limit.bias)};
    if (stages.Fit()) return stages;
  }
  return {};
}
inline constexpr Stages kStages = kIsSliced ? MostStagesOfSlices() : MostStages();
inline constexpr int kTicketStages = 4;
// A step is read until its dquery is made, so no barrier of its own guards it.
inline constexpr int kStepStages = 16;
static_assert(kStages.queries + kStages.dS < kStepStages);

struct Shared {
  Tiles<kStages.keys, kKeyTile, kHeadSize> key;
#if !SHARES_POOL
  Tiles<kStages.keys, kKeyTile, kValueSize> value;
#endif
  Tiles<kStages.queries, kQueryTile, kHeadSize> query;
  Tiles<kStages.douts(), kQueryTile, kValueSize> dout;
  Tiles<kStages.dS, kKeyTile, kQueryTile> dS;
#ifdef BIAS
  Tiles<kStages.bias, kBiasRows, kKeyTile * kBytesOf<Bias> / 2> bias;
#endif
  Offsets offsets[kStages.queries][kQueryTile];
  DropRecord drop_records[kStages.queries][kHasDropout ? kQueryTile : 1];
  uint16_t kept_keys[kStages.keys][kHasKeptKeys ? kKeyTile : 8];
  Offsets selectors[3][8];  // Each has one half for the terms of each OffsetKind.
  uint32_t findings;        // This holds Findings::Bits.
  Step steps[kStepStages];
  ItemHeader items[kStages.keys];
  Pipeline<kStages.keys> key_pipeline;
  Pipeline<kStages.queries> query_pipeline;
  Pipeline<kStages.dS> ds_pipeline;
  // A tile arrives with its queries, so only `empty` is used.
  Pipeline<kStages.bias> bias_pipeline;
  Pipeline<kTicketStages> ticket_pipeline, added_pipeline;
  int64_t ticket_places[kTicketStages];
  MaskedStep masked_steps[kHasMask ? kStages.queries : 1];
#ifdef SCORE_MOD
  PrefetchedWords prefetched;
#endif
#if HAS_PARTNER
  Exchanges<2, kQueryTile> exchanges;
  Mailbox mailbox;
  Pipeline<kStages.douts()> dout_pipeline;
  INLINE auto& DOutPipeline() { return dout_pipeline; }
#else
  INLINE auto& DOutPipeline() { return query_pipeline; }
#endif

#if SHARES_POOL
  INLINE auto Values(int stage) const { return key[stage]; }
#else
  INLINE auto Values(int stage) const { return value[stage]; }
#endif
};

// Where one warp is in each pipeline.
struct PipelineStates {
  INLINE explicit PipelineStates(Shared& shared)
      : keys(shared.key_pipeline),
        queries(shared.query_pipeline),
        douts(shared.DOutPipeline()),
        dS(shared.ds_pipeline),
        bias(shared.bias_pipeline),
        tickets(shared.ticket_pipeline),
        added(shared.added_pipeline),
        shared_(shared) {}

  INLINE Step& step() const { return shared_.steps[steps % kStepStages]; }

  PipelineState<kStages.keys> keys;
  PipelineState<kStages.queries> queries;
  PipelineState<kStages.douts()> douts;  // Only slices use it.
  PipelineState<kStages.dS> dS;
  PipelineState<kStages.bias> bias;
  PipelineState<kTicketStages> tickets, added;
  uint32_t steps = 0;  // So many steps are done.

 private:
  Shared& shared_;
};

}  // namespace jax_fattn::hopper::backward
