#include "xla_ffi/handlers/dispatch.h"

#include <optional>
#include <string>
#include <variant>

#include "xla_ffi/cudnn/executor.h"
#include "xla_ffi/handlers/hopper_call.h"
#include "xla_ffi/handlers/v1_call.h"
#include "xla_ffi/hopper/backward.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn {
namespace {

using AnyCall = std::variant<cudnn::Call, hopper::Call>;

AnyCall Decode(Target target, const Frame& frame) {
  const bool is_hopper = DeviceArchitecture() == hopper::kArchitecture;
  if (target == Target::kHopperBackward) {
    if (is_hopper) return hopper::DecodeBackward(frame);
    throw std::runtime_error("this call was compiled for a Hopper GPU: compile it for this one");
  }
  cudnn::Call call = v1::Decode(target, frame);
  if (auto own = v1::ForHopper(call, frame); own && is_hopper) return *own;
  return call;
}

std::string DescribeCudnn() {
  try {
    const int64_t version = cudnn::CudnnVersion();
    return "cuDNN " + std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) +
           "." + std::to_string(version % 100);
  } catch (const std::exception&) {
    return "no cuDNN";
  }
}

ffi::Error Failure(const std::string& reason) {
  return ffi::Error::Internal(
      "jax_fattn: " + reason + ". On " + DescribeDevice() + ", " + DescribeCudnn() +
      ". implementation=\"xla\" needs no kernel; `python -m jax_fattn` checks the set-up.");
}

template <typename Body>
ffi::Error OnDeviceOf(Stream stream, const Body& body) noexcept {
  std::optional<ScopedContext> scope;  // Outlives a failure, whose message names the GPU.
  try {
    scope.emplace(stream);
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return Failure(error.what());
  } catch (...) {
    return Failure("unknown failure");
  }
}

}  // namespace

ffi::Error Initialize(Target target, const Frame& frame, Stream stream) noexcept {
  return OnDeviceOf(stream, [&] {
    const AnyCall call = Decode(target, frame);
    const auto* own = std::get_if<hopper::Call>(&call);
    const Module loaded(own ? hopper::BackwardVariant(own->configuration)
                            : cudnn::KernelsAroundCudnn(DeviceArchitecture()),
                        stream);
  });
}

ffi::Error Execute(Target target, const Frame& frame, Stream stream,
                   const Workspace& workspace) noexcept {
  return OnDeviceOf(stream, [&] {
    const AnyCall call = Decode(target, frame);
    const auto* own = std::get_if<hopper::Call>(&call);
    own ? hopper::RunBackward(*own, stream, workspace)
        : cudnn::Run(std::get<cudnn::Call>(call), stream, workspace);
  });
}

}  // namespace jax_fattn
