// Where a call's workspace comes from.
#pragma once

#include <cstddef>
#include <functional>
#include <stdexcept>
#include <string>

#include "xla_ffi/runtime/device.h"

namespace jax_fattn {

struct Workspace {
  static constexpr const char* kRemedy = "Use a smaller batch or free some device memory";

  // A result of the call, if it has one for the purpose.
  void* data = nullptr;
  size_t bytes = 0;
  // Gives device memory that no other work uses until this call's has run, or null.
  std::function<void*(size_t bytes)> allocate;

  // These throw std::runtime_error with `remedy` if there is no room.
  void* Take(size_t wanted, const char* remedy = kRemedy) const {
    return wanted <= bytes ? data : TakeMore(wanted, remedy);
  }

  // Apart from all that was taken so far.
  void* TakeMore(size_t wanted, const char* remedy = kRemedy) const {
    // XLA's allocator retries for a long while before it gives up on a hopeless size.
    if (void* memory = wanted < DeviceMemoryBytes() ? allocate(wanted) : nullptr) return memory;
    throw std::runtime_error("no room for a workspace of " + std::to_string(wanted >> 20) +
                             " MiB. " + remedy);
  }
};

}  // namespace jax_fattn
