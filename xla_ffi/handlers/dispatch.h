// Decodes a call and hands it to one engine.
#ifndef XLA_FFI_HANDLERS_DISPATCH_H_
#define XLA_FFI_HANDLERS_DISPATCH_H_

#include "xla_ffi/handlers/frame.h"
#include "xla_ffi/runtime/workspace.h"

namespace jax_fattn {

// Every failure comes back as an error that names the reason, the GPU and the versions.

// Compiles and loads the kernels of ours that the call needs. XLA records no CUDA graph meanwhile.
ffi::Error Initialize(Target target, const Frame& frame, Stream stream) noexcept;
ffi::Error Execute(Target target, const Frame& frame, Stream stream,
                   const Workspace& workspace) noexcept;

}  // namespace jax_fattn

#endif  // XLA_FFI_HANDLERS_DISPATCH_H_
