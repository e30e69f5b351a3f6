// The passes of the portable kernels. Each is a kernel of its own.
#pragma once

#include "xla_ffi/kernels/common/numbers.h"

namespace jax_fattn::portable {

enum Pass {
  kForward,
  kDQuery,  // It runs before the next, which needs its scalars.
  kDKeys,
  kBackward,  // It does the work of both.
  kDBias,
  kShortForward,  // These two are for rows whose keys fit one tile.
  kShortBackward,
  kTangent,  // It makes the output's tangent, and the later ones make those of the gradients.
  kTDQuery,
  kTDKey,
  kTDValue,
  kTDKeys,  // It does the work of the last two.
};

constexpr const char* NameOf(int pass) {
  constexpr const char* kNames[] = {"forward", "dquery",        "dkeys",          "backward",
                                    "dbias",   "short_forward", "short_backward", "tangent",
                                    "tdquery", "tdkey",         "tdvalue",        "tdkeys"};
  return kNames[pass];
}

// The name may end with its line.
constexpr Pass PassNamed(const char* name) {
  for (int pass = kForward; pass < kTDKeys; ++pass) {
    int i = 0;
    while (NameOf(pass)[i] && NameOf(pass)[i] == name[i]) ++i;
    if (!NameOf(pass)[i] && name[i] <= ' ') return Pass(pass);
  }
  return kTDKeys;
}

constexpr bool IsShort(Pass pass) { return pass == kShortForward || pass == kShortBackward; }
constexpr bool IsOfTangents(Pass pass) { return pass >= kTangent; }
// Then two warps share each slab: one makes P and dvalue, and the other dS and dkey.
constexpr bool SharesSlabs(Pass pass) { return pass == kDKeys || pass == kBackward; }
constexpr bool HoldsKeys(Pass pass) { return SharesSlabs(pass) || pass >= kTDKey; }

// A pass of tangents makes vectors of the head's size, or of the value's, or both.
constexpr bool MakesHeads(Pass pass) { return pass != kTangent && pass != kTDValue; }
constexpr bool MakesValues(Pass pass) { return pass != kTDQuery && pass != kTDKey; }

// Its tokens have these vectors. A query's value is its output's cotangent.
enum Vector { kHead, kTHead, kValue, kTValue, kVectors };

// Which operands have a tangent.
struct Moving {
  bool query, key, value, dout, bias;

  constexpr bool IsRead(Pass pass, bool is_held, int vector) const {
    if (is_held && vector >= kValue && !MakesHeads(pass)) return false;
    const bool of_key = is_held == HoldsKeys(pass);
    return vector == kTHead ? of_key ? key : query : vector != kTValue || (of_key ? value : dout);
  }
};

}  // namespace jax_fattn::portable
