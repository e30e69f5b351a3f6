// A variant of the portable kernels, from its macros.
#pragma once

#include "xla_ffi/kernels/attention/bias.cuh"
#include "xla_ffi/kernels/attention/dropout.cuh"
#include "xla_ffi/kernels/attention/factors.cuh"
#include "xla_ffi/kernels/sm80/params.h"

namespace jax_fattn::portable {

inline constexpr Pass kPass = PassNamed(VALUE_OF(PASS));
inline constexpr int kHeadSize = HEAD_SIZE, kValueSize = VALUE_SIZE;  // Both are multiples of 8.
inline constexpr bool kAsksMask = IS_SET(ASKS_MASK);  // Cells alone do not say what is hidden.
inline constexpr bool kIsSplit = IS_SET(IS_SPLIT);    // Several blocks share each walk.
inline constexpr Tiling kTiling = {WARPS,      SLABS,       TILE,   STAGES,
                                   HEAD_STEPS, VALUE_STEPS, BLOCKS, SLICES};

inline constexpr int kThreads = kTiling.threads(kPass), kSlabs = kTiling.slabs,
                     kSlices = kTiling.slices;
inline constexpr int kCopyThreads = 32 * kTiling.warps;  // The first so many copy the tiles.
inline constexpr int kWarpTokens = kSlabs * kSlabTokens, kHeldTokens = kTiling.held();
inline constexpr int kTile = kTiling.tile, kChunks = kTile / kChunkTokens;
inline constexpr Side kHeld = HoldsKeys(kPass) ? kKeySide : kQuerySide;
inline constexpr Moving kMoving = {IS_SET(MOVES_QUERY), IS_SET(MOVES_KEY), IS_SET(MOVES_VALUE),
                                   IS_SET(MOVES_DOUT), IS_SET(MOVES_BIAS)};
inline constexpr Memory::Contents kContents = {kTiling.WidthOf(kHeadSize),
                                               kTiling.WidthOf(kValueSize),
                                               kBytesOf<Element>,
                                               kBytesOf<Bias>,
                                               kBiasHasLines,
                                               kHasKeptKeys,
                                               kAsksMask,
                                               kIsHalf<Element>,
                                               kMoving,
                                               IS_SET(USES_WGMMA)};
inline constexpr Memory kMemory = Memory::Of(kPass, kTiling, kContents);

// Tokens are shuffled on their way to shared memory, so that a lane's two rows are neighbours, and
// its eight columns of a chunk too. It then reads their bias and mask in whole words.
using Logits = float[kChunkTokens / 2];
using NarrowP = Narrowed<Element, kChunkTokens>;
inline constexpr int kLaneColumns = kChunkTokens / 4;

#define JOINED(a, b) a##b
#define KERNEL_OF(pass) JOINED(portable_, pass)
#define PORTABLE_KERNEL                                                           \
  extern "C" __global__ void __launch_bounds__(kThreads* kSlices, kTiling.blocks) \
      KERNEL_OF(PASS)(const __grid_constant__ Params p)

INLINE int Slice() { return kSlices > 1 ? threadIdx.y : 0; }

INLINE uint32_t FixedAddress(int slice = Slice()) {
  extern __shared__ __align__(kContents.uses_wgmma ? 1024 : 16) char memory[];
  return SharedAddress(memory) + slice * (kMemory.fixed + kTiling.stages * kMemory.stage);
}

// Warps that share their slabs have one number.
INLINE int Warp() {
  return Uniform(SharesSlabs(kPass) ? threadIdx.x / 32 % kTiling.warps : threadIdx.x / 32);
}
INLINE int FirstRowOfLane() { return Lane() / 4 * 2; }
INLINE int FirstColumnOfLane() { return Lane() % 4 * kLaneColumns; }

}  // namespace jax_fattn::portable
