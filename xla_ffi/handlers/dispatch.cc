#include "xla_ffi/handlers/dispatch.h"

#include <optional>
#include <string>

#include "xla_ffi/cudnn/executor.h"
#include "xla_ffi/handlers/hopper_call.h"
#include "xla_ffi/handlers/v1_call.h"
#include "xla_ffi/hopper/backward.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn {
namespace {

void Dispatch(Target target, const Frame& frame, Stream stream, const Workspace& workspace) {
  const bool is_hopper = DeviceArchitecture() == hopper::kArchitecture;
  if (target == Target::kHopperBackward) {
    if (is_hopper) return hopper::RunBackward(hopper::DecodeBackward(frame), stream, workspace);
    throw std::runtime_error("this call was compiled for a Hopper GPU: compile it for this one");
  }
  const cudnn::Call call = v1::Decode(target, frame);
  const std::optional<hopper::Call> own = is_hopper ? v1::ForHopper(call, frame) : std::nullopt;
  own ? hopper::RunBackward(*own, stream, workspace) : cudnn::Run(call, stream, workspace);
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

}  // namespace

void CompileAhead(Target target, const Frame& frame) noexcept {
  try {
    for (int architecture : VisibleArchitectures()) {
      if (target == Target::kHopperBackward) {
        if (architecture != hopper::kArchitecture) continue;
        CubinOf(hopper::BackwardVariant(hopper::DecodeConfiguration(frame)));
      } else if (architecture >= cudnn::kOldestArchitecture) {
        CubinOf(cudnn::KernelsAroundCudnn(architecture));
      }
    }
  } catch (const std::exception&) {
    // The program may be meant for another machine, and this one have no driver.
  }
}

ffi::Error Execute(Target target, const Frame& frame, Stream stream,
                   const Workspace& workspace) noexcept {
  std::optional<ScopedContext> scope;  // Outlives a failure, whose message names the GPU.
  try {
    scope.emplace(stream);
    Dispatch(target, frame, stream, workspace);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return Failure(error.what());
  } catch (...) {
    return Failure("unknown failure");
  }
}

}  // namespace jax_fattn
