// The XLA FFI handlers. Exported programs store their target names, operands and attributes, so a
// change that an old program would not satisfy needs a new version beside the old one.
#ifndef XLA_FFI_HANDLERS_H_
#define XLA_FFI_HANDLERS_H_

#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_fattn_forward_v1);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_fattn_backward_v1);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_fattn_paged_v1);

#endif  // XLA_FFI_HANDLERS_H_
