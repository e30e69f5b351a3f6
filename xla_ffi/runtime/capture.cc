#include "xla_ffi/runtime/capture.h"

#include <mutex>
#include <utility>
#include <vector>

#include "xla_ffi/runtime/driver.h"

namespace jax_fattn {
namespace {

using Resource = std::shared_ptr<const void>;

struct Released {
  std::mutex mutex;
  std::vector<std::unique_ptr<Resource>> resources;
};

Released& ReleasedResources() {
  static auto* const released = new Released;  // Never destroyed: CUDA may be gone at exit.
  return *released;
}

void Release(void* resource) {
  std::lock_guard<std::mutex> lock(ReleasedResources().mutex);
  ReleasedResources().resources.emplace_back(static_cast<Resource*>(resource));
}

}  // namespace

Capture::Capture(Stream stream) {
  CUstreamCaptureStatus status;
  CALL_DRIVER(cuStreamIsCapturing, stream, &status);
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
  CUgraph graph;
  CALL_DRIVER(cuStreamGetCaptureInfo, stream, &status, nullptr, &graph, nullptr, nullptr, nullptr);
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  CALL_DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
  graph_ = graph, previous_mode_ = mode;
}

Capture::~Capture() {
  auto mode = static_cast<CUstreamCaptureMode>(previous_mode_);
  if (is_recording()) DRIVER(cuThreadExchangeStreamCaptureMode)(&mode);
}

void Capture::Retain(Resource resource) const {
  CUuserObject object;
  CALL_DRIVER(cuUserObjectCreate, &object, new Resource(std::move(resource)), Release, 1,
              CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  CALL_DRIVER(cuGraphRetainUserObject, static_cast<CUgraph>(graph_), object, 1,
              CU_GRAPH_USER_OBJECT_MOVE);
}

void* Capture::Allocate(size_t bytes) const {
  CUdeviceptr address;
  if (DRIVER(cuMemAlloc)(&address, bytes) != CUDA_SUCCESS) return nullptr;
  void* memory = reinterpret_cast<void*>(address);
  Retain(Resource(memory, [address](void*) { DRIVER(cuMemFree)(address); }));
  return memory;
}

void FreeReleasedResources() {
  std::vector<std::unique_ptr<Resource>> resources;  // Freed after the lock is released.
  std::lock_guard<std::mutex> lock(ReleasedResources().mutex);
  resources.swap(ReleasedResources().resources);
}

}  // namespace jax_fattn
