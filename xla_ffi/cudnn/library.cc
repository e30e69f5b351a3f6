#include "xla_ffi/cudnn/library.h"

#include <cudnn.h>

#include <map>
#include <mutex>
#include <vector>

#include "xla_ffi/runtime/libraries.h"

namespace jax_fattn::cudnn {
namespace {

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

void* CudnnLibrary() {
  static void* const library =
      OpenLibrary("libcudnn.so.9", "Install jax-fattn[cuda12] or jax-fattn[cuda13]");
  return library;
}

int64_t CudnnVersion() { return LOOK_UP(CudnnLibrary(), cudnnGetVersion)(); }

int64_t CudnnCudaVersion() { return LOOK_UP(CudnnLibrary(), cudnnGetCudartVersion)(); }

BorrowedHandle::BorrowedHandle(int device, Stream stream) : device_(device) {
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

}  // namespace jax_fattn::cudnn
