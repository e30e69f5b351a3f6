// The XLA FFI targets.
#ifndef XLA_FFI_HANDLERS_H_
#define XLA_FFI_HANDLERS_H_

#include "xla/ffi/api/ffi.h"

// Exported programs store these names, and the attributes that they take.
XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_fattn_forward_v1);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_fattn_backward_v1);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_fattn_paged_v1);

// The same, with a workspace as the first result, so that XLA can put them in its CUDA graphs.
XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_fattn_recordable_forward_v1);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_fattn_recordable_backward_v1);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_fattn_recordable_paged_v1);

#endif  // XLA_FFI_HANDLERS_H_
