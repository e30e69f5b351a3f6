#include "xla_ffi/libraries.h"

#include <cudnn.h>
#include <dlfcn.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "kernels_image.inc"
#include "xla_ffi/driver.h"
#include "xla_ffi/kernel_params.h"

namespace jax_fattn {
namespace {

void* Open(const char* name, const char* remedy) {
  // A library that is already loaded wins over any other of that name on the search path.
  if (void* library = dlopen(name, RTLD_NOW)) return library;
  throw std::runtime_error(std::string("cannot load ") + dlerror() + ". " + remedy);
}

#define CALL_CUDNN(name, ...) CheckCudnn(LOOK_UP(CudnnLibrary(), name)(__VA_ARGS__), #name)

void CheckCudnn(cudnnStatus_t status, const char* function) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string(function) + ": " +
                           LOOK_UP(CudnnLibrary(), cudnnGetErrorString)(status));
}

struct HandlePool {
  std::mutex mutex;
  std::map<int, std::vector<cudnnHandle_t>> idle;
};

HandlePool& Handles() {
  static auto* const pool = new HandlePool;  // Never destroyed: CUDA may be gone at exit.
  return *pool;
}

}  // namespace

void* DriverLibrary() {
  static void* const library = Open("libcuda.so.1", "Install the NVIDIA driver.");
  return library;
}

void* Symbol(void* library, const char* name) {
  if (void* symbol = dlsym(library, name)) return symbol;
  throw std::runtime_error(std::string(name) + " is missing: upgrade the NVIDIA driver and cuDNN.");
}

void Check(CUresult result, const char* function) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  DRIVER(cuGetErrorString)(result, &reason);
  throw std::runtime_error(std::string(function) + ": " + (reason ? reason : "unknown error"));
}

void* CudnnLibrary() {
  static void* const library =
      Open("libcudnn.so.9", "Install JAX's CUDA packages: pip install 'jax[cuda13]'.");
  return library;
}

int64_t CudnnVersion() { return LOOK_UP(CudnnLibrary(), cudnnGetVersion)(); }

bool HasNvrtc() { return dlopen("libnvrtc.so.13", RTLD_NOW) || dlopen("libnvrtc.so.12", RTLD_NOW); }

ScopedContext::ScopedContext(CUcontext context) { CALL_DRIVER(cuCtxPushCurrent, context); }

ScopedContext::ScopedContext(CUstream stream) {
  CUcontext context;
  CALL_DRIVER(cuStreamGetCtx, stream, &context);
  CALL_DRIVER(cuCtxPushCurrent, context);
}

ScopedContext::~ScopedContext() {
  CUcontext popped;
  DRIVER(cuCtxPopCurrent)(&popped);
}

CUcontext CurrentContext() {
  CUcontext context;
  CALL_DRIVER(cuCtxGetCurrent, &context);
  return context;
}

int CurrentDevice() {
  CUdevice device;
  CALL_DRIVER(cuCtxGetDevice, &device);
  return device;
}

size_t DeviceMemoryBytes() {
  size_t bytes;
  CALL_DRIVER(cuDeviceTotalMem, &bytes, CurrentDevice());
  return bytes;
}

void LaunchMarks::Add(CUstream stream) {
  CUevent& event = events_[stream];
  if (!event) CALL_DRIVER(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
  CALL_DRIVER(cuEventRecord, event, stream);
}

LaunchMarks::~LaunchMarks() {
  // Waiting for the whole device instead would break any CUDA graph that is being recorded.
  for (const auto& [stream, event] : events_) {
    DRIVER(cuEventSynchronize)(event);
    DRIVER(cuEventDestroy)(event);
  }
}

std::string DescribeEnvironment() {
  std::string text;
  try {
    const int device = CurrentDevice();
    char name[256];
    int major, minor, driver;
    CALL_DRIVER(cuDeviceGetName, name, sizeof(name), device);
    CALL_DRIVER(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    CALL_DRIVER(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
    CALL_DRIVER(cuDriverGetVersion, &driver);
    text = std::string(name) + " (sm" + std::to_string(major * 10 + minor) + "), CUDA driver " +
           std::to_string(driver / 1000) + "." + std::to_string(driver % 1000 / 10) + ", ";
    const int64_t cudnn = CudnnVersion();
    return text + "cuDNN " + std::to_string(cudnn / 10000) + "." +
           std::to_string(cudnn / 100 % 100) + "." + std::to_string(cudnn % 100);
  } catch (const std::exception& error) {
    return text + "unknown (" + error.what() + ")";
  }
}

BorrowedHandle::BorrowedHandle(int device, CUstream stream) : device_(device) {
  {
    std::lock_guard<std::mutex> lock(Handles().mutex);
    if (auto& idle = Handles().idle[device]; !idle.empty()) {
      handle_ = idle.back();
      idle.pop_back();
    }
  }
  if (!handle_) CALL_CUDNN(cudnnCreate, &handle_);
  CALL_CUDNN(cudnnSetStream, handle_, stream);
}

BorrowedHandle::~BorrowedHandle() {
  std::lock_guard<std::mutex> lock(Handles().mutex);
  Handles().idle[device_].push_back(handle_);
}

CUlibrary LoadImage(const void* fatbin) {
  CUlibrary library;
  CALL_DRIVER(cuLibraryLoadData, &library, fatbin, nullptr, nullptr, 0, nullptr, nullptr, 0);
  return library;
}

CUkernel FindKernel(CUlibrary library, const std::string& name) {
  CUkernel kernel;
  CALL_DRIVER(cuLibraryGetKernel, &kernel, library, name.c_str());
  return kernel;
}

void LaunchGrid(CUkernel kernel, unsigned blocks, unsigned threads, unsigned shared_bytes,
                const void* params, CUstream stream) {
  void* arguments[] = {const_cast<void*>(params)};
  CALL_DRIVER(cuLaunchKernel, reinterpret_cast<CUfunction>(kernel), blocks, 1, 1, threads, 1, 1,
              shared_bytes, stream, arguments, nullptr);
}

CUkernel FindKernel(const char* name) {
  static const CUlibrary library = LoadImage(kKernelsImage);
  return FindKernel(library, name);
}

void LaunchKernel(CUkernel kernel, int64_t threads, const void* params, CUstream stream) {
  // Every kernel strides over its work, so the grid only has to fill the GPU.
  constexpr int64_t kMaxBlocks = 4096;
  const int64_t blocks = std::clamp<int64_t>(CeilDiv<int64_t>(threads, kBlockSize), 1, kMaxBlocks);
  LaunchGrid(kernel, blocks, kBlockSize, 0, params, stream);
}

void ZeroBytes(void* data, size_t bytes, CUstream stream) {
  CALL_DRIVER(cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(data), 0, bytes, stream);
}

}  // namespace jax_fattn
