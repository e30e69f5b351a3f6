// The CUDA driver and cuDNN, found at run time. Failures throw std::runtime_error.
#ifndef XLA_FFI_LIBRARIES_H_
#define XLA_FFI_LIBRARIES_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

// Declared here so that only the files that call CUDA need its headers.
struct CUctx_st;
struct CUevent_st;
struct CUkern_st;
struct CUstream_st;
struct cudnnContext;

namespace jax_fattn {

using Context = CUctx_st*;
using Kernel = CUkern_st*;
using Stream = CUstream_st*;
using CudnnHandle = cudnnContext*;

// The cuDNN that JAX loaded. Call it only once JAX's CUDA backend has started.
void* CudnnLibrary();
int64_t CudnnVersion();  // 91900 for 9.19.0.
bool HasNvrtc();

// Makes a context current for a scope.
class ScopedContext {
 public:
  explicit ScopedContext(Context context);
  explicit ScopedContext(Stream stream);
  ~ScopedContext();
  ScopedContext(const ScopedContext&) = delete;
  ScopedContext& operator=(const ScopedContext&) = delete;
};

// These speak of the current context.
Context CurrentContext();
int CurrentDevice();
size_t DeviceMemoryBytes();
std::string DescribeEnvironment();  // The GPU and the versions. Never throws.

// Remembers the last launch on each stream, and waits for them all when it is destroyed.
class LaunchMarks {
 public:
  LaunchMarks() = default;
  ~LaunchMarks();
  LaunchMarks(const LaunchMarks&) = delete;
  LaunchMarks& operator=(const LaunchMarks&) = delete;
  void Add(Stream stream);

 private:
  std::map<Stream, CUevent_st*> events_;
};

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

// A kernel of kernels.cu, by name.
Kernel FindKernel(const char* name);
void LaunchKernel(Kernel kernel, int64_t threads, const void* params, Stream stream);
void ZeroBytes(void* data, size_t bytes, Stream stream);

}  // namespace jax_fattn

#endif  // XLA_FFI_LIBRARIES_H_
