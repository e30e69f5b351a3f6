// What a call needs when XLA records it into a CUDA graph, which is replayed without the handler.
#ifndef XLA_FFI_RUNTIME_CAPTURE_H_
#define XLA_FFI_RUNTIME_CAPTURE_H_

#include <cstddef>
#include <memory>

#include "xla_ffi/runtime/device.h"

namespace jax_fattn {

// While one exists, this thread may build plans and load kernels even if it is recording.
class Capture {
 public:
  explicit Capture(Stream stream);
  ~Capture();
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;

  bool is_recording() const { return graph_ != nullptr; }
  // Keeps `resource` until the graph, its copies and their launches are all gone. CUDA reports
  // that on a thread that must not call CUDA, so `resource` must be freed in the background.
  void Retain(std::shared_ptr<const void> resource) const;
  // Device memory that lasts as long, or null.
  void* Allocate(size_t bytes) const;

 private:
  void* graph_ = nullptr;
  int previous_mode_ = 0;
};

}  // namespace jax_fattn

#endif  // XLA_FFI_RUNTIME_CAPTURE_H_
