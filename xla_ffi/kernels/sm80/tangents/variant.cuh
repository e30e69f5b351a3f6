// What a pass of tangents reads and multiplies, from its macros. A tangent that is zero is absent.
#pragma once

#include "xla_ffi/kernels/sm80/tangents/params.h"
#include "xla_ffi/kernels/sm80/variant.cuh"

namespace jax_fattn::portable {

inline constexpr bool kMakesHeads = MakesHeads(kPass), kMakesValues = MakesValues(kPass);

template <Vector kVector>
inline constexpr bool kIsHeld = kMoving.IsRead(kPass, true, kVector);
template <Vector kVector>
inline constexpr bool kPasses = kMoving.IsRead(kPass, false, kVector);
template <Vector kVector>
inline constexpr int kSizeOf = kContents.SizeOf(kVector);
template <Vector kVector>
inline constexpr int kStepsInRegisters = kContents.StepsInRegisters(kTiling, kVector);
template <Vector kVector, bool kOfHeld>
inline constexpr int kStartOf = kContents.StartOf(kPass, kTiling, kOfHeld, kVector);

inline constexpr bool kMovesDots = kIsHeld<kTHead> || kPasses<kTHead>;
inline constexpr bool kMovesSlopes = IS_SET(MOVES_SLOPES), kMovesTerms = mod::kSumCount > 0;
inline constexpr bool kMovesLogits = kMovesDots || kMoving.bias || kMovesSlopes || kMovesTerms;
inline constexpr bool kMovesLse = kMovesLogits || IS_SET(MOVES_SINKS);
inline constexpr bool kMovesDP = kMakesHeads && (kIsHeld<kTValue> || kPasses<kTValue>);
inline constexpr bool kFindsCentres = kPass == kTangent && !IS_SET(HAS_CENTRES);
static_assert(kPass == kTangent || kModAdds, "no source has a score_mod's second derivative");

// A product takes so many chunks at once. A part is one slab's share of one of them.
inline constexpr int kChunksAtOnce = CHUNKS, kParts = kSlabs * kChunksAtOnce;
using Parts = Logits[kParts];
using NarrowParts = NarrowP[kParts];

}  // namespace jax_fattn::portable
