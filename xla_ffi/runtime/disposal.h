// Frees things on a thread of its own. Freeing device memory or code waits for all of the device's
// work, and a handler that did so could keep a collective from ever finishing.
#ifndef XLA_FFI_RUNTIME_DISPOSAL_H_
#define XLA_FFI_RUNTIME_DISPOSAL_H_

#include <functional>
#include <memory>

namespace jax_fattn {

// Never waits and calls no CUDA function, so CUDA's callbacks may use it too.
void FreeInBackground(std::function<void()> free);

// For all that was handed over so far.
void WaitUntilFreed();

// Any thread may drop the last reference to the result.
template <typename T>
std::shared_ptr<T> FreedInBackground(T* owned) {
  return {owned, [](T* dropped) { FreeInBackground([dropped] { delete dropped; }); }};
}

}  // namespace jax_fattn

#endif  // XLA_FFI_RUNTIME_DISPOSAL_H_
