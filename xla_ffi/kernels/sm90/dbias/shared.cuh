// A variant's configuration, and the pipelines in shared memory through which its warps hand on
// work.
#pragma once

#include "xla_ffi/kernels/attention/mask.cuh"
#include "xla_ffi/kernels/sm90/dbias/params.h"
#include "xla_ffi/kernels/sm90/matrix_tiles.cuh"
#include "xla_ffi/kernels/sm90/pipeline.cuh"

namespace jax_fattn::hopper::dbias {

using portable::Params;
inline constexpr int kHeadSize = CeilDiv(HEAD_SIZE, 16) * 16;
inline constexpr int kValueSize = CeilDiv(VALUE_SIZE, 16) * 16;
inline constexpr int kQueryTile = QUERY_TILE, kKeyTile = KEY_TILE;
inline constexpr int kHalves = HalvesOf(kKeyTile), kOwnKeys = kKeyTile / kHalves;
inline constexpr int kWarpgroups = kQueryTile / kStripTokens * kHalves;
inline constexpr bool kHasBits = IS_SET(ASKS_MASK);
static_assert(kBiasHasLines && !kHasScales && kWarpgroups <= 4 && kOwnKeys % 16 == 0);
static_assert(!kHasMask || kOwnKeys == kStripTokens);

// These give the first query and key of a warpgroup, in its item.
constexpr int FirstQueryOf(int warpgroup) { return warpgroup / kHalves * kStripTokens; }
constexpr int FirstKeyOf(int warpgroup) { return warpgroup % kHalves * kOwnKeys; }

// A tile of one matrix of dbias, and a share of the heads whose gradients it sums.
struct Item {
  int query, key, matrix, split;

  // Neighbours have the tiles of one matrix, and so read the same vectors.
  INLINE static Item At(const Params& p, int index) {
    const int strip = p.passing_tiles.Quotient(index);
    const uint32_t rest = p.held_tiles.Quotient(strip), split = rest / p.sharing.matrices;
    return {p.held_tiles.Remainder(strip) * kQueryTile, p.passing_tiles.Remainder(index) * kKeyTile,
            int(rest - split * p.sharing.matrices), int(split)};
  }
};

// A byte for each warpgroup. With none, the step only ends its item.
enum StepFlags : uint32_t { kSeesSome = 1, kCutsEdges = 2, kAsksBits = 4 };

struct Alibi {
  int32_t distance;
  float slope;
};

// One head's part in an item.
struct alignas(16) Header {
  TileBounds bounds;
  Seeds seeds;
  Alibi alibi;
  uint32_t flags;
};

struct alignas(16) Step {
  uint16_t kept_keys[128], bits[kHasBits ? kQueryTile / kQueriesPerWord : 1][128];
  QueryScalars scalars[kQueryTile];
  Header header;
};
inline constexpr int kStepStages = 4;

// A stage has one panel of both factors: of queries and keys, or of dout and values.
using Biases = BiasTiles<kWarpgroups, kOwnKeys>;
inline constexpr int kPanelStages =
    (kSharedBytes - sizeof(Biases) - kStepStages * sizeof(Step) - 256) /
    ((kQueryTile + kKeyTile) * kRowBytes);
static_assert(kPanelStages * kPanelWidth >= kHeadSize && kPanelStages * kPanelWidth >= kValueSize);

struct Shared {
  Tiles<kPanelStages, kQueryTile, kPanelWidth> of_queries;
  Tiles<kPanelStages, kKeyTile, kPanelWidth> of_keys;
  Biases bias;
  Step steps[kStepStages];
  Pipeline<kPanelStages> panel_pipeline;
  Pipeline<kStepStages> step_pipeline;
  Pipeline<1> bias_pipeline;
};

// Where one warp is in each pipeline.
struct PipelineStates {
  INLINE explicit PipelineStates(Shared& shared)
      : panels(shared.panel_pipeline), steps(shared.step_pipeline), bias(shared.bias_pipeline) {}

  PipelineState<kPanelStages> panels;
  PipelineState<kStepStages> steps;
  PipelineState<1> bias;
};

}  // namespace jax_fattn::hopper::dbias
