#include "xla_ffi/handlers/dispatch.h"

#include <optional>
#include <string>
#include <vector>

#include "xla_ffi/handlers/hopper_call.h"
#include "xla_ffi/handlers/overlap.h"
#include "xla_ffi/handlers/portable_call.h"
#include "xla_ffi/handlers/serving_call.h"
#include "xla_ffi/handlers/v1_call.h"
#include "xla_ffi/launch/backward.h"
#include "xla_ffi/launch/forward.h"
#include "xla_ffi/launch/serving.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn {
namespace {

bool IsHoppers(Target target) {
  return target == Target::kHopperForward || target == Target::kHopperBackward ||
         target == Target::kHopperDecode;
}

bool IsV1(Target target) { return target != Target::kPortable && !IsHoppers(target); }

// On such a GPU, our own backward may run in cuDNN's place.
std::optional<hopper::Call> OwnBackward(const cudnn::Call& call, const Frame& frame,
                                        int architecture) {
  return architecture == hopper::kArchitecture ? v1::ForHopper(call, frame) : std::nullopt;
}

std::vector<Variant> EngineVariants(Target target, const Frame& frame, int architecture) {
  if (target == Target::kPortable)
    return {portable::VariantOf(portable::DecodeConfiguration(frame), architecture)};
  if (IsV1(target)) {
    if (const auto own = OwnBackward(v1::Decode(target, frame), frame, architecture))
      return hopper::VariantsOf(own->configuration);
    return {cudnn::KernelsAroundCudnn(architecture)};
  }
  if (architecture != hopper::kArchitecture) return {};
  if (target == Target::kHopperForward)
    return hopper::forward::VariantsOf(hopper::DecodeForwardConfiguration(frame));
  if (target == Target::kHopperDecode)
    return hopper::decode::VariantsOf(hopper::decode::DecodeConfiguration(frame));
  return hopper::VariantsOf(hopper::DecodeBackwardConfiguration(frame));
}

std::vector<Variant> VariantsOf(Target target, const Frame& frame, int architecture) {
  if (architecture < cudnn::kOldestArchitecture) return {};
  std::vector<Variant> variants = EngineVariants(target, frame, architecture);
  variants.push_back(CopyBackVariant(architecture));
  return variants;
}

void Dispatch(Target target, const Frame& frame, Stream stream, const Workspace& workspace) {
  if (target == Target::kPortable) return portable::Run(portable::Decode(frame), stream);
  if (target == Target::kHopperForward) {
    return hopper::forward::Run(hopper::DecodeForward(frame), stream, workspace);
  }
  if (target == Target::kHopperDecode) {
    return hopper::decode::Run(hopper::decode::Decode(frame), stream, workspace);
  }
  if (target == Target::kHopperBackward) {
    return hopper::RunBackward(hopper::DecodeBackward(frame), stream, workspace);
  }
  const cudnn::Call call = v1::Decode(target, frame);
  const auto own = OwnBackward(call, frame, DeviceArchitecture());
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

}  // namespace

void RefuseOtherBuilds(Target target, const Frame& frame) {
  if (IsV1(target) && !frame.workspace) return;
  const auto build = frame.attributes.get<std::string_view>("build");
  if (build.has_value() && *build == BuildDigest()) return;
  throw std::runtime_error(
      "this executable was compiled with another release of jax_fattn. Compile it again, or store "
      "it with jax.export, whose programs run in every later release");
}

void CompileFor(int architecture, Target target, const Frame& frame) {
  for (const Variant& variant : VariantsOf(target, frame.WithAnyAddresses(), architecture))
    CubinOf(variant);
}

cudnn::HeldPlans Load(Target target, const Frame& given) {
  RefuseOtherBuilds(target, given);
  const int architecture = DeviceArchitecture();
  if (IsHoppers(target) && architecture != hopper::kArchitecture) {
    throw std::runtime_error("this call was compiled for a Hopper GPU: compile it for this one");
  }
  const Frame frame = given.WithAnyAddresses();
  for (const Variant& variant : VariantsOf(target, frame, architecture)) LoadKernels(variant);
  if (!IsV1(target)) return {};
  const cudnn::Call call = v1::Decode(target, frame);
  return OwnBackward(call, frame, architecture) ? cudnn::HeldPlans() : cudnn::Load(call);
}

void Enqueue(Target target, Frame frame, Stream stream, std::function<void*(size_t)> allocate,
             bool always_copies) {
  Workspace workspace{nullptr, 0, std::move(allocate)};
  if (frame.workspace) {
    const ffi::AnyBuffer given(&*frame.workspace);
    workspace.data = Bytes(given), workspace.bytes = given.size_bytes();
  }
  const CopyBack moved = MoveResultsApart(frame, workspace);
  Dispatch(target, frame, stream, workspace);
  if (moved.count || always_copies) PutResultsInPlace(moved, stream);
}

ffi::Error Failure(const std::string& reason) {
  return ffi::Error::Internal(
      "jax_fattn: " + reason + ". On " + DescribeDevice() + ", " + DescribeCudnn() +
      ". implementation=\"xla\" needs no kernel; `python -m jax_fattn` checks the set-up.");
}

}  // namespace jax_fattn
