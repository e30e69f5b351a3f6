#include "xla_ffi/runtime/capture.h"

#include <utility>

#include "xla_ffi/runtime/disposal.h"
#include "xla_ffi/runtime/driver.h"

// CUDA 13's header declares only the next version, which drivers before 12.3 lack.
extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus*, cuuint64_t*,
                                              CUgraph*, const CUgraphNode**, size_t*);

namespace jax_fattn {
namespace {

using Resource = std::shared_ptr<const void>;

void Release(void* resource) { delete static_cast<Resource*>(resource); }

}  // namespace

Capture::Capture(Stream stream) {
  CUstreamCaptureStatus status;
  CALL_DRIVER(cuStreamIsCapturing, stream, &status);
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
  CUgraph graph;
  CALL_DRIVER(cuStreamGetCaptureInfo_v2, stream, &status, nullptr, &graph, nullptr, nullptr);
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
  const auto free = [address, context = CurrentContext()] {
    DRIVER(cuCtxSetCurrent)(context);
    DRIVER(cuMemFree)(address);
  };
  Retain(Resource(memory, [free](void*) { FreeInBackground(free); }));
  return memory;
}

}  // namespace jax_fattn
