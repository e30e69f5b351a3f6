// The cuDNN that JAX loaded. Use it only once JAX's CUDA backend has started.
// Failures throw std::runtime_error.
#ifndef XLA_FFI_CUDNN_LIBRARY_H_
#define XLA_FFI_CUDNN_LIBRARY_H_

#include <cstdint>

#include "xla_ffi/runtime/device.h"

struct cudnnContext;

namespace jax_fattn::cudnn {

using CudnnHandle = cudnnContext*;

void* CudnnLibrary();
int64_t CudnnVersion();      // 91900 for 9.19.0.
int64_t CudnnCudaVersion();  // That it was built for: 12090 for 12.9.

// A handle serves one thread and one device at a time, so each call borrows one from a pool.
class BorrowedHandle {
 public:
  BorrowedHandle(int device, Stream stream);
  ~BorrowedHandle();
  BorrowedHandle(const BorrowedHandle&) = delete;
  BorrowedHandle& operator=(const BorrowedHandle&) = delete;
  CudnnHandle get() const { return handle_; }

 private:
  int device_;
  CudnnHandle handle_ = nullptr;
};

}  // namespace jax_fattn::cudnn

#endif  // XLA_FFI_CUDNN_LIBRARY_H_
