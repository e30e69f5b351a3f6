// Where a call's workspace comes from.
#ifndef XLA_FFI_RUNTIME_WORKSPACE_H_
#define XLA_FFI_RUNTIME_WORKSPACE_H_

#include <cstddef>
#include <functional>
#include <stdexcept>
#include <string>

#include "xla_ffi/runtime/capture.h"

namespace jax_fattn {

struct Workspace {
  // A result of the call, if it has one for the purpose.
  void* data = nullptr;
  size_t bytes = 0;
  // Gives device memory that lasts until the enqueued work is done, or null.
  std::function<void*(size_t bytes)> allocate;

  // If there is no room, throws std::runtime_error with `remedy`.
  void* Take(size_t wanted, const Capture& capture,
             const char* remedy = "Use a smaller batch or free some device memory") const {
    if (wanted <= bytes) return data;
    // XLA's allocator retries for a long while before it gives up on a hopeless size.
    if (wanted < DeviceMemoryBytes()) {
      if (void* memory = capture.is_recording() ? capture.Allocate(wanted) : allocate(wanted)) {
        return memory;
      }
    }
    throw std::runtime_error("no room for a workspace of " + std::to_string(wanted >> 20) +
                             " MiB. " + remedy);
  }
};

}  // namespace jax_fattn

#endif  // XLA_FFI_RUNTIME_WORKSPACE_H_
