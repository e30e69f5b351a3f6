// The GPU that a call runs on. Failures throw std::runtime_error.
#pragma once

#include <cstddef>
#include <cstdint>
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
  explicit ScopedContext(
      int device);  // This takes the device's primary context, which XLA has made.
  ~ScopedContext();
  ScopedContext(const ScopedContext&) = delete;
  ScopedContext& operator=(const ScopedContext&) = delete;
};

// The newest CUDA that it runs: 12040 for 12.4, and 0 if there is no driver.
int DriverVersion();

// The GPUs on which this process has a context.
std::vector<int> ActiveDevices();
int ArchitectureOf(int device);  // 90 for sm90.

struct DeviceSize {
  int multiprocessors, shared_bytes;  // A block may have so much shared memory.
};
DeviceSize SizeOf(int device);

// These speak of the current context.
Context CurrentContext();
int CurrentDevice();
int DeviceArchitecture();
int DeviceMultiprocessors();
size_t DeviceMemoryBytes();
std::string DescribeDevice();  // The GPU and its driver. Never throws.

void ZeroBytes(void* data, size_t bytes, Stream stream);

// Writes a CUtensorMap of 16-bit elements.
void EncodeTensorMap(void* map, const void* data, int rank, const uint64_t* dims,
                     const uint64_t* strides, const uint32_t* box, bool is_swizzled);

}  // namespace jax_fattn
