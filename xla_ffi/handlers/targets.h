// The XLA FFI targets.
#pragma once

#include "xla/ffi/api/ffi.h"

// Exported programs store the v1 and v2 targets that are not recordable: see
// docs/internals/formats.md. A recordable twin has a workspace as its first result, so XLA can put
// it in its CUDA graphs.
#define JAX_FATTN_TARGETS(X)              \
  X(forward_v1, kForward)                 \
  X(backward_v1, kBackward)               \
  X(paged_v1, kPaged)                     \
  X(forward_v2, kForwardV2)               \
  X(hopper_forward, kHopperForward)       \
  X(hopper_backward, kHopperBackward)     \
  X(hopper_decode, kHopperDecode)         \
  X(hopper_dbias, kHopperDBias)           \
  X(hopper_lists, kHopperLists)           \
  X(portable, kPortable)                  \
  X(portable_decode, kPortableDecode)     \
  X(hopper_tangents, kHopperTangents)     \
  X(portable_tangents, kPortableTangents) \
  X(mask_cells, kMaskCells)

// Each target and each twin must be registered with all four of its stages.
#define JAX_FATTN_DECLARE_STAGES(symbol)                \
  XLA_FFI_DECLARE_HANDLER_SYMBOL(symbol##_instantiate); \
  XLA_FFI_DECLARE_HANDLER_SYMBOL(symbol##_prepare);     \
  XLA_FFI_DECLARE_HANDLER_SYMBOL(symbol##_initialize);  \
  XLA_FFI_DECLARE_HANDLER_SYMBOL(symbol);
#define JAX_FATTN_DECLARE(name, target) \
  JAX_FATTN_DECLARE_STAGES(jax_fattn_##name) JAX_FATTN_DECLARE_STAGES(jax_fattn_recordable_##name)
JAX_FATTN_TARGETS(JAX_FATTN_DECLARE)
#undef JAX_FATTN_DECLARE
#undef JAX_FATTN_DECLARE_STAGES

// The type of their state, which must be registered first.
extern "C" XLA_FFI_TypeId* jax_fattn_state_type_id();
extern "C" const XLA_FFI_TypeInfo* jax_fattn_state_type_info();
