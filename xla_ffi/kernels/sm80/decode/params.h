// What the host and the portable decoding kernel agree on.
#pragma once

#include "xla_ffi/kernels/decoding/params.h"

namespace jax_fattn::portable::decode {

using namespace decoding;

// A warp attends 16 vectors. Where those are too wide for its registers, several share them: each
// has a part of the dot products, and then a part of the value.
struct Tiling {
  int warps, sharers;  // The first counts only those with different vectors.
  int keys, stages;
  int blocks;  // So many run on a multiprocessor.

  constexpr int threads() const { return 32 * warps * sharers; }
};

// Shared memory has the stages, and then the sharers' parts of the dot products.
struct Memory {
  // `bytes` is of a stored feature.
  constexpr Memory(const Tiling& tiling, int head_size, int value_size, int bytes, bool shares_pool)
      : own_head(CeilDiv(head_size, tiling.sharers * 16) * 16),
        own_value(CeilDiv(value_size, tiling.sharers * 16) * 16),
        key_pitch((own_head * tiling.sharers * bytes / 16 | 1) * 16),
        value_pitch(shares_pool ? key_pitch : (own_value * tiling.sharers * bytes / 16 | 1) * 16),
        stage(tiling.keys * (key_pitch + !shares_pool * value_pitch)),
        parts(tiling.stages * stage),
        all(parts + (tiling.sharers > 1) * tiling.threads() * tiling.keys * 2) {}

  int own_head, own_value;     // A sharer has so many features. The last ones may be zeros.
  int key_pitch, value_pitch;  // An odd count of 16 bytes puts eight rows in different banks.
  int stage, parts, all;
};

}  // namespace jax_fattn::portable::decode
