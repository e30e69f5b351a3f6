// The cuDNN that JAX loaded. Use it only once JAX's CUDA backend has started.
// Failures throw std::runtime_error.
#pragma once

#include <cstdint>
#include <mutex>

#include "xla_ffi/runtime/device.h"

struct cudnnContext;

namespace jax_fattn::cudnn {

using CudnnHandle = cudnnContext*;

void* CudnnLibrary();
int64_t CudnnVersion();      // 91900 for 9.19.0.
int64_t CudnnCudaVersion();  // That it was built for: 12090 for 12.9.

// A handle serves one thread at a time. Each device has two, so that no launch waits for a plan to
// be built. The first use makes the handle, which may wait for the device.
class LockedHandle {
 public:
  enum Use { kPlanning, kLaunching };

  LockedHandle(int device, Use use);
  CudnnHandle get() const { return handle_; }
  void SetStream(Stream stream) const;

 private:
  std::unique_lock<std::mutex> lock_;
  CudnnHandle handle_ = nullptr;
};

}  // namespace jax_fattn::cudnn
