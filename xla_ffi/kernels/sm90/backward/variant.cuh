// A variant of the Hopper backward, from its macros.
#pragma once

#include "xla_ffi/kernels/attention/bias.cuh"
#include "xla_ffi/kernels/attention/dropout.cuh"
#include "xla_ffi/kernels/sm90/backward/params.h"
#include "xla_ffi/kernels/sm90/partners.cuh"

namespace jax_fattn::hopper::backward {

inline constexpr Sizes kSizes = {kSlices};
inline constexpr bool kIsOrdered = IS_SET(IS_ORDERED);  // See tickets.cuh.
inline constexpr bool kOwnsRows = IS_SET(OWNS_ROWS);    // See own_sum.cuh.

// XLA makes it from the dS that is stored as a bias's gradient is.
inline constexpr bool kLeavesDQuery = IS_SET(LEAVES_DQUERY);

// A whole vector has so many words of 16 bytes.
inline constexpr int kHeadWords = kSizes.head / 8, kValueWords = kSizes.value / 8;
inline constexpr Division kDivision = kSizes.division();
inline constexpr int kKeyTile = kSizes.key_tile();
static_assert(kSizes.chunks_in_place() <= kMostChunksInPlace);
static_assert(!kOwnsRows || (kDivision == kQueriesApart && !kIsOrdered));

// Spare registers go to a second tile of logits, then to the keys and values themselves.
inline constexpr bool kHasTwoTiles = kSizes.features() <= (kHeadSize > 96 ? 160 : 192);
inline constexpr bool kHoldsKeys = kSizes.features() <= 128;

// A wider dquery is made in fewer pieces if the keys' warpgroups leave it room.
constexpr int KeyRegisters() {
  const bool is_busy = !kIsLinear || kHasAddend || kHasDropout;
  if (kDivision == kKeysOnly) return 240;
  if (kDivision == kAllApart) return kHeadSize > 256 || (kIsSliced && is_busy) ? 208 : 192;
  if (kSizes.features() > (is_busy ? 192 : 224) || kHoldsKeys || kHeadSize <= 64) return 208;
  return kHeadSize <= 96 ? 200 : 192;
}

// They add up to what the block was launched with.
inline constexpr int kKeyRegisters = KeyRegisters();
inline constexpr int kProducerRegisters = kDivision == kQueriesApart ? 32 : 24;
inline constexpr int kQueryRegisters = 512 - kProducerRegisters - 2 * kKeyRegisters;

}  // namespace jax_fattn::hopper::backward
