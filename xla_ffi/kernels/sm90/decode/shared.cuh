// A variant's configuration, and the pipelines in shared memory through which its warps hand on
// work.
#pragma once

#include "xla_ffi/kernels/decoding/item.cuh"
#include "xla_ffi/kernels/sm90/decode/params.h"
#include "xla_ffi/kernels/sm90/pipeline.cuh"
#include "xla_ffi/kernels/sm90/tile.cuh"

namespace jax_fattn::hopper::decode {

inline constexpr Tiling kTiling = {WARPGROUPS, KEY_TILE,     QUERY_STAGES,
                                   KEY_STAGES, VALUE_STAGES, STORED_STAGES};
inline constexpr int kWarpgroups = kTiling.warpgroups;

// One instruction widens FP8 to float16. But weights have the query's type, whose range may be
// greater, and so must the values.
static_assert(kWidens == (kTiling.stored_stages > 0));
#if STORED_STAGES && !SHARES_POOL
using KeyElement = Float16;
#else
using KeyElement = Element;
#endif

// As they are multiplied, filled up with zeros.
inline constexpr int kHeadSize = CeilDiv(HEAD_SIZE, 16) * 16;
inline constexpr int kValueSize = CeilDiv(VALUE_SIZE, 16) * 16;
// A tile's width counts 16 bits.
inline constexpr int kHeadWidth = kHeadSize * kBytesOf<Element> / 2;
inline constexpr int kValueWidth = kValueSize * kBytesOf<Element> / 2;

inline constexpr int kItemUnits = kTiling.item_vectors(kValueSize) / kUnitVectors;
inline constexpr int kSharers = kWarpgroups / kItemUnits;  // Warpgroups with the same unit.
inline constexpr int kOwnValueSize = kValueSize / kSharers;
static_assert(kSharers == 1 || kOwnValueSize % kPanelWidth == 0);
static_assert(kTiling.query_stages % kItemUnits == 0, "a slot always serves the same warpgroup");

inline constexpr int kProducerWarps = 2, kWideningWarps = 4 * kWidens;

INLINE int UnitsOf(int vectors) { return kItemUnits > 1 && vectors > kUnitVectors ? 2 : 1; }

inline constexpr int kItemStages = 4;
// They cover the time to find the next item. More would take it before another block could.
inline constexpr int kTokenStages = 384 / kKeyTile;

// An absent pipeline keeps one stage's barriers, and no memory.
constexpr int AtLeastOne(int stages) { return stages ? stages : 1; }
inline constexpr int kStoredWidth = (kHeadSize > kValueSize ? kHeadSize : kValueSize) / 2;

struct Shared {
  Tiles<kTiling.query_stages, kUnitVectors, kHeadWidth> query;
  Tiles<kTiling.key_stages, kKeyTile, kHeadWidth> key;
#if !SHARES_POOL
  Tiles<kTiling.value_stages, kKeyTile, kValueWidth> value;
#endif
#if STORED_STAGES
  Tiles<kTiling.stored_stages, kKeyTile, kStoredWidth> stored;
#endif
#if VALUE_SIZE > 256  // See follower.cuh.
  uint4 P[kKeyTile / 16][128];
  float factors[kUnitVectors];
#endif
  int32_t tokens[kTokenStages][kKeyTile];  // Where a tile's keys lie in the pool, or -1.
  Item items[kItemStages];
  Pipeline<kItemStages> item_pipeline;
  Pipeline<kTokenStages> token_pipeline;
  Pipeline<kTiling.query_stages> query_pipeline;
  Pipeline<kTiling.key_stages> key_pipeline;
  Pipeline<AtLeastOne(kTiling.value_stages)> value_pipeline;
  Pipeline<AtLeastOne(kTiling.stored_stages)> stored_pipeline;
  Pipeline<1> p_pipeline;
};

// Where one warp is in each pipeline.
struct PipelineStates {
  INLINE explicit PipelineStates(Shared& shared)
      : items(shared.item_pipeline),
        tokens(shared.token_pipeline),
        queries(shared.query_pipeline),
        keys(shared.key_pipeline),
        values(shared.value_pipeline),
        stored(shared.stored_pipeline),
        P(shared.p_pipeline) {}

  PipelineState<kItemStages> items;
  PipelineState<kTokenStages> tokens;
  PipelineState<kTiling.query_stages> queries;
  PipelineState<kTiling.key_stages> keys;
  PipelineState<AtLeastOne(kTiling.value_stages)> values;
  PipelineState<AtLeastOne(kTiling.stored_stages)> stored;
  PipelineState<1> P;
};

}  // namespace jax_fattn::hopper::decode
