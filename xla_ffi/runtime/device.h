// The GPU that a call runs on. Failures throw std::runtime_error.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

// Declared here so that only the files that call CUDA need its headers.
struct CUctx_st;
struct CUstream_st;

namespace jax_fattn {

using Context = CUctx_st*;
using Stream = CUstream_st*;

// Makes a context current for a scope.
class ScopedContext {
 public:
  explicit ScopedContext(Context context);
  explicit ScopedContext(Stream stream);
  explicit ScopedContext(int device);  // Its primary context, which XLA has made.
  ~ScopedContext();
  ScopedContext(const ScopedContext&) = delete;
  ScopedContext& operator=(const ScopedContext&) = delete;
};

// The newest CUDA that it runs: 12040 for 12.4, and 0 if there is no driver.
int DriverVersion();

// The GPUs on which this process has a context.
std::vector<int> ActiveDevices();
int ArchitectureOf(int device);  // 90 for sm90.

// These speak of the current context.
Context CurrentContext();
int CurrentDevice();
int DeviceArchitecture();
int DeviceMultiprocessors();
size_t DeviceMemoryBytes();
std::string DescribeDevice();  // The GPU and its driver. Never throws.

void ZeroBytes(void* data, size_t bytes, Stream stream);

}  // namespace jax_fattn
