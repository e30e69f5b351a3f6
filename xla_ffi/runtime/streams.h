// Orders streams, and knows when one is being recorded. Failures throw std::runtime_error.
#pragma once

#include <cstdint>

#include "xla_ffi/runtime/device.h"

namespace jax_fattn {

Stream NewStream();  // Apart from the default stream, and never destroyed.

// What is enqueued on `waiting` from now on runs after all that `awaited` has now. The host goes
// on.
void WaitFor(Stream waiting, Stream awaited);

// Whether the stream records into a CUDA graph, which XLA will replay without the handler.
bool IsRecording(Stream stream);

// Unlike the stream's address, no later stream gets it.
uint64_t IdOf(Stream stream);

// While one exists, this thread may allocate and load even if it is recording.
class RelaxedRecording {
 public:
  RelaxedRecording();
  ~RelaxedRecording();
  RelaxedRecording(const RelaxedRecording&) = delete;
  RelaxedRecording& operator=(const RelaxedRecording&) = delete;

 private:
  int previous_mode_;
};

}  // namespace jax_fattn
