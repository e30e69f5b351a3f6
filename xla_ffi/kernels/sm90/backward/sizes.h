// What follows from the two head sizes, for the host and the kernels of the Hopper backward.
#pragma once

#include "xla_ffi/kernels/sm90/slices.h"

namespace jax_fattn::hopper::backward {

inline constexpr int kQueryTile = 64;
inline constexpr int kChunkWidth = 16;  // So many features are multiplied, and summed, together.
inline constexpr int kChunkBytes = kChunkWidth * sizeof(float), kLineBytes = 2 * kChunkBytes;
inline constexpr int kMostChunksInPlace = 576 / kChunkWidth / 2;
inline constexpr int kPassThreads = 256, kPassHeads = 4;

// Which warpgroup makes which gradient. Those of keys and values stay in registers.
enum Division {
  kQueriesApart,  // Two have 64 keys each, and a third makes dquery.
  kKeysOnly,      // Those two leave no registers for a third, and share dquery.
  kAllApart,      // For 64 keys in all, one has dvalue, one dkey and one dquery.
};

struct Sizes : Slices {
  // These two are of a slice.
  constexpr int features() const { return WidthOf(head) + WidthOf(value); }
  constexpr int panels() const {
    return CeilDiv(WidthOf(head), kPanelWidth) + CeilDiv(WidthOf(value), kPanelWidth);
  }

  constexpr Division division() const {
    return count() > 1 || panels() > 5 ? kAllApart : features() > 256 ? kKeysOnly : kQueriesApart;
  }
  constexpr int key_tile() const { return division() == kAllApart ? 64 : 128; }
  constexpr int main_threads() const { return division() == kKeysOnly ? 384 : 512; }

  // The chunks of a query's float32 sum, and those of them that fit its place in dquery in whole
  // sectors.
  constexpr int chunks() const { return CeilDiv(head, kChunkWidth); }
  constexpr int chunks_in_place() const { return head / kChunkWidth / 2; }

  // A pass gives each thread eight features of a few heads.
  constexpr int pass_lanes() const {
    int lanes = kPassHeads;
    while (8 * lanes < head || 8 * lanes < value) lanes *= 2;
    return lanes;
  }
  constexpr int pass_tokens() const { return kPassThreads / pass_lanes(); }
};

}  // namespace jax_fattn::hopper::backward
