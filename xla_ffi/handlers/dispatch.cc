#include "xla_ffi/handlers/dispatch.h"

#include <optional>
#include <string>
#include <vector>

#include "xla_ffi/cudnn/executor.h"
#include "xla_ffi/handlers/hopper_call.h"
#include "xla_ffi/handlers/portable_call.h"
#include "xla_ffi/handlers/serving_call.h"
#include "xla_ffi/handlers/v1_call.h"
#include "xla_ffi/hopper/backward.h"
#include "xla_ffi/hopper/forward.h"
#include "xla_ffi/hopper/serving.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn {
namespace {

bool IsHoppers(Target target) {
  return target == Target::kHopperForward || target == Target::kHopperBackward ||
         target == Target::kHopperServing;
}

std::vector<Variant> VariantsOf(Target target, const Frame& frame, int architecture) {
  if (architecture < cudnn::kOldestArchitecture) return {};
  if (target == Target::kPortable)
    return {portable::VariantOf(portable::DecodeConfiguration(frame), architecture)};
  if (!IsHoppers(target)) return {cudnn::KernelsAroundCudnn(architecture)};
  if (architecture != hopper::kArchitecture) return {};
  if (target == Target::kHopperForward)
    return hopper::forward::VariantsOf(hopper::DecodeForwardConfiguration(frame));
  if (target == Target::kHopperServing)
    return hopper::serving::VariantsOf(hopper::serving::DecodeConfiguration(frame));
  return hopper::VariantsOf(hopper::DecodeBackwardConfiguration(frame));
}

void Dispatch(Target target, const Frame& frame, Stream stream, const Workspace& workspace) {
  const bool is_hopper = DeviceArchitecture() == hopper::kArchitecture;
  if (IsHoppers(target) && !is_hopper) {
    throw std::runtime_error("this call was compiled for a Hopper GPU: compile it for this one");
  }
  if (target == Target::kPortable) return portable::Run(portable::Decode(frame), stream);
  if (target == Target::kHopperForward) {
    return hopper::forward::Run(hopper::DecodeForward(frame), stream, workspace);
  }
  if (target == Target::kHopperServing) {
    return hopper::serving::Run(hopper::serving::Decode(frame), stream, workspace);
  }
  if (target == Target::kHopperBackward) {
    return hopper::RunBackward(hopper::DecodeBackward(frame), stream, workspace);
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
      for (const Variant& variant : VariantsOf(target, frame, architecture)) CubinOf(variant);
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
