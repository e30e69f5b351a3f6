// The GPU that a call runs on. Failures throw std::runtime_error.
#ifndef XLA_FFI_RUNTIME_DEVICE_H_
#define XLA_FFI_RUNTIME_DEVICE_H_

#include <cstddef>
#include <map>
#include <set>
#include <string>

// Declared here so that only the files that call CUDA need its headers.
struct CUctx_st;
struct CUevent_st;
struct CUstream_st;

namespace jax_fattn {

using Context = CUctx_st*;
using Stream = CUstream_st*;

// Makes a context current for a scope.
class ScopedContext {
 public:
  explicit ScopedContext(Context context);
  explicit ScopedContext(Stream stream);
  ~ScopedContext();
  ScopedContext(const ScopedContext&) = delete;
  ScopedContext& operator=(const ScopedContext&) = delete;
};

// The newest CUDA that it runs: 12040 for 12.4, and 0 if there is no driver.
int DriverVersion();

// Of all the GPUs that this process can see.
std::set<int> VisibleArchitectures();

// These speak of the current context.
Context CurrentContext();
int CurrentDevice();
int DeviceArchitecture();  // 90 for sm90.
int DeviceMultiprocessors();
size_t DeviceMemoryBytes();
std::string DescribeDevice();  // The GPU and its driver. Never throws.

void ZeroBytes(void* data, size_t bytes, Stream stream);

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

}  // namespace jax_fattn

#endif  // XLA_FFI_RUNTIME_DEVICE_H_
