// The XLA FFI targets.
#ifndef XLA_FFI_HANDLERS_TARGETS_H_
#define XLA_FFI_HANDLERS_TARGETS_H_

#include "xla/ffi/api/ffi.h"

// Exported programs store the three v1 targets that are not recordable: see docs/formats.md.
// A recordable twin has a workspace as its first result, so XLA can put it in its CUDA graphs.
#define JAX_FATTN_TARGETS(X)          \
  X(forward_v1, kForward)             \
  X(backward_v1, kBackward)           \
  X(paged_v1, kPaged)                 \
  X(hopper_forward, kHopperForward)   \
  X(hopper_backward, kHopperBackward) \
  X(hopper_serving, kHopperServing)   \
  X(portable, kPortable)

#define JAX_FATTN_DECLARE(name, target)                        \
  XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_fattn_##name);            \
  XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_fattn_recordable_##name); \
  XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_fattn_recordable_##name##_instantiate);
JAX_FATTN_TARGETS(JAX_FATTN_DECLARE)
#undef JAX_FATTN_DECLARE

namespace jax_fattn {

// The state that instantiating a call leaves. XLA cannot store it, and so instantiates the call
// again when it loads a compiled program. With no state, it would skip that.
struct KernelsCompiled {
  static inline xla::ffi::TypeId id;
};

}  // namespace jax_fattn

#endif  // XLA_FFI_HANDLERS_TARGETS_H_
