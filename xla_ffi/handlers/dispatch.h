// Decodes a call and hands it to one engine.
#ifndef XLA_FFI_HANDLERS_DISPATCH_H_
#define XLA_FFI_HANDLERS_DISPATCH_H_

#include "xla_ffi/handlers/frame.h"
#include "xla_ffi/runtime/workspace.h"

namespace jax_fattn {

// Compiles the kernels of ours that a call will need on this machine's GPUs, while XLA compiles or
// loads the program. Only the attributes can be read then. A failure is left for the call to
// report.
void CompileAhead(Target target, const Frame& frame) noexcept;

// Every failure comes back as an error that names the reason, the GPU and the versions.
ffi::Error Execute(Target target, const Frame& frame, Stream stream,
                   const Workspace& workspace) noexcept;

}  // namespace jax_fattn

#endif  // XLA_FFI_HANDLERS_DISPATCH_H_
