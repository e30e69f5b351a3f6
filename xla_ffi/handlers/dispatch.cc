#include "xla_ffi/handlers/dispatch.h"

#include <optional>
#include <string>
#include <vector>

#include "xla_ffi/handlers/decoder.h"
#include "xla_ffi/handlers/overlap.h"
#include "xla_ffi/handlers/v1/decoder.h"
#include "xla_ffi/launch/families.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn {
namespace {

// A stored format has none.
const Family* FamilyOf(Target target) {
  switch (target) {
    case Target::kHopperForward:
      return &kHopperForward;
    case Target::kHopperBackward:
      return &kHopperBackward;
    case Target::kHopperDecode:
      return &kHopperDecode;
    case Target::kMaskCells:
      return &kMaskCells;
    case Target::kHopperDBias:
      return &kHopperDBias;
    case Target::kHopperLists:
      return &kHopperLists;
    case Target::kPortable:
      return &kPortable;
    case Target::kPortableDecode:
      return &kPortableDecode;
    case Target::kHopperTangents:
      return &kHopperTangents;
    case Target::kPortableTangents:
      return &kPortableTangents;
    default:
      return nullptr;
  }
}

// A decoded call: a problem for one of our families, or else a call for cuDNN.
struct Decoded {
  Decoded(Target target, const Frame& frame, int architecture) : family(FamilyOf(target)) {
    if (family) {
      problem = DecodeProblem(frame);
    } else {
      for_cudnn = v1::Decode(target, frame);
      if (architecture == kHopper) problem = v1::ForHopper(*for_cudnn, frame);
      if (problem) family = &kHopperBackward;
    }
  }

  bool Suits(int architecture) const {
    return family && family->needs_hopper ? architecture == kHopper
                                          : architecture >= cudnn::kOldestArchitecture;
  }

  std::vector<Variant> Variants(int architecture) const {
    if (!Suits(architecture)) return {};
    std::vector<Variant> variants = family ? family->variants(*problem, architecture)
                                           : std::vector{cudnn::KernelsAroundCudnn(architecture)};
    variants.push_back(CopyBackVariant(architecture));
    return variants;
  }

  const Family* family;
  std::optional<Problem> problem;
  std::optional<cudnn::Call> for_cudnn;
};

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
  if (!FamilyOf(target) && !frame.workspace) return;
  const auto build = frame.attributes.get<std::string_view>("build");
  if (build.has_value() && *build == BuildDigest()) return;
  throw std::runtime_error(
      "this executable was compiled with another release of jax_fattn. Compile it again, or store "
      "it with jax.export, whose programs run in every later release");
}

void CompileFor(int architecture, Target target, const Frame& frame) {
  for (const Variant& variant :
       Decoded(target, frame.WithAnyAddresses(), architecture).Variants(architecture))
    CubinOf(variant);
}

cudnn::HeldPlans Load(Target target, const Frame& given) {
  RefuseOtherBuilds(target, given);
  const int architecture = DeviceArchitecture();
  const Decoded call(target, given.WithAnyAddresses(), architecture);
  if (call.family && !call.Suits(architecture))
    throw std::runtime_error(
        "this call was compiled for another kind of GPU: compile it for this one");
  for (const Variant& variant : call.Variants(architecture)) LoadKernels(variant);
  return call.family ? cudnn::HeldPlans() : cudnn::Load(*call.for_cudnn);
}

void Enqueue(Target target, Frame frame, Stream stream, std::function<void*(size_t)> allocate,
             bool always_copies) {
  Workspace workspace{nullptr, 0, std::move(allocate)};
  if (frame.workspace) {
    const ffi::AnyBuffer given(&*frame.workspace);
    workspace.data = Bytes(given), workspace.bytes = given.size_bytes();
  }
  const CopyBack moved = MoveResultsApart(frame, workspace);
  Decoded call(target, frame, DeviceArchitecture());
  // No lowering has sized the workspace of a stored call for our backward.
  if (call.family && call.for_cudnn) call.problem->multiprocessors = DeviceMultiprocessors();
  call.family ? call.family->launch(*call.problem, stream, workspace)
              : cudnn::Run(*call.for_cudnn, stream, workspace);
  if (moved.count || always_copies) PutResultsInPlace(moved, stream);
}

ffi::Error Failure(const std::string& reason) {
  return ffi::Error::Internal(
      "jax_fattn: " + reason + ". On " + DescribeDevice() + ", " + DescribeCudnn() +
      ". implementation=\"xla\" needs no kernel; `python -m jax_fattn` checks the set-up.");
}

}  // namespace jax_fattn
