// What the configs of all families say. A config is a list of macros that comes before the source,
// as jax_fattn/_engines/native/config.py writes it. A flag that is not set is left out.
#pragma once

#include "xla_ffi/kernels/common/floats.cuh"

namespace jax_fattn {

#define TEXT_OF(x) #x
#define VALUE_OF(macro) TEXT_OF(macro)
#define IS_SET(flag) (TEXT_OF(flag)[0] == '1')

using Element = ELEMENT;  // The query and the output have this type.
inline constexpr bool kHasMask = IS_SET(HAS_MASK), kFindsMax = IS_SET(FINDS_MAX);
inline constexpr bool kKeepsRemainders = IS_SET(KEEPS_REMAINDERS);

}  // namespace jax_fattn
