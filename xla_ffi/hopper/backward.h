// Our own backward for sm90. It takes cuDNN's output and residual, and needs no plan.
#ifndef XLA_FFI_HOPPER_BACKWARD_H_
#define XLA_FFI_HOPPER_BACKWARD_H_

#include <cstddef>
#include <cstdint>

#include "xla_ffi/call.h"
#include "xla_ffi/libraries.h"

namespace jax_fattn::hopper {

// On the current device. An exported program may ask for this engine anywhere.
bool CanRun(const Call& call);

size_t WorkspaceBytes(const Call& call);

// Writes all of the gradients, with zeros for tokens that take no part.
void Run(const Call& call, void* workspace, Stream stream);

int64_t CallsRun();  // In this process.

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_HOPPER_BACKWARD_H_
