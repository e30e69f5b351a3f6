// Stands in for the CUDA driver, so that the real handlers and small kernels run on the CPU.
#include <cstdint>
#include <cstring>
#include <map>
#include <string>

#include "tests/native/host_floats.h"
#include "xla_ffi/cudnn/executor.h"
#include "xla_ffi/handlers/dispatch.h"
#include "xla_ffi/handlers/overlap.h"
#include "xla_ffi/handlers/targets.h"
#include "xla_ffi/runtime/kernels.h"

#define __device__
#define __global__
#define __grid_constant__
constexpr struct {
  int x;
} blockIdx{0}, threadIdx{0}, blockDim{1}, gridDim{1};
#include "xla_ffi/kernels/around_cudnn/kernels.cu"
#include "xla_ffi/kernels/copy_back/kernels.cu"

namespace jax_fattn {
namespace {

int architecture = 90;
int64_t cudnn_version = 91900;
size_t memory_bytes = 0;
std::string build_digest;

template <typename Params, void (*kernel)(Params)>
std::pair<const std::string, void (*)(const void*)> Entry() {
  return {Params::kName, [](const void* params) { kernel(*static_cast<const Params*>(params)); }};
}

// The CPU has no stages, so each run loads its call.
template <Target target, bool is_recordable>
ffi::Error Handle(ffi::RemainingArgs args, ffi::RemainingRets results,
                  ffi::Dictionary attributes) try {
  const Frame frame = Frame::Of(args, results, attributes, is_recordable);
  // All ones are NaN in every type, which shows whatever is read before it is written.
  bool overlaps = false;
  for (size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer result = *Unwrap(results.get<ffi::AnyBuffer>(i));
    overlaps |= LiesOverAnOperand(result, frame);
    if (!LiesOverAnOperand(result, frame)) std::memset(Bytes(result), 0xff, result.size_bytes());
  }
  std::vector<std::vector<char>> scratch;
  const cudnn::HeldPlans plans = Load(target, frame);
  const auto allocate = [&](size_t bytes) {
    if (is_recordable && frame.attributes.contains("config") && !overlaps)
      throw std::runtime_error("the lowering gave this shard too small a workspace");
    return scratch.emplace_back(bytes, char(0xff)).data();
  };
  Enqueue(target, frame, nullptr, allocate, /*always_copies=*/false);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return Failure(error.what());
}

auto Binding() { return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs(); }

}  // namespace

cudnn::LockedHandle::LockedHandle(int, Use) {}
void cudnn::LockedHandle::SetStream(Stream) const {}
int64_t cudnn::CudnnVersion() { return cudnn_version; }
const char* BuildDigest() { return build_digest.c_str(); }
int CurrentDevice() { return 0; }
int DeviceMultiprocessors() { return 132; }
int DeviceArchitecture() { return architecture; }
size_t DeviceMemoryBytes() { return memory_bytes; }
std::string DescribeDevice() { return "the host stand-in"; }
void ZeroBytes(void* data, size_t bytes, Stream) { std::memset(data, 0, bytes); }
void EncodeTensorMap(void*, const void*, int, const uint64_t*, const uint64_t*, const uint32_t*,
                     bool) {}
bool IsRecording(Stream) { return false; }
void LoadKernels(const Variant&) {}
const std::string& CubinOf(const Variant&) { std::abort(); }
Module::Module(const Variant&, Stream) {}

void Module::Launch(const char* kernel, unsigned, Threads, unsigned, const void* params,
                    Start) const {
  static const std::map<std::string, void (*)(const void*)> kernels = {
      Entry<PrepareLaunch, prepare_launch>(),      Entry<ClearDeadTokens, clear_dead_tokens>(),
      Entry<ClearMaskedRows, clear_masked_rows>(), Entry<RepackLse, repack_lse>(),
      Entry<AccumulateDBias, accumulate_dbias>(),  Entry<CopyBack, copy_back>()};
  // host_kernels.cc stands in for those of attention.
  for (const char* family : {"hopper_", "portable_", "decoding_"}) {
    if (!std::strncmp(kernel, family, std::strlen(family))) return;
  }
  kernels.at(kernel)(params);
}

#define DEFINE(name, target)                                                                   \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fattn_##name, (Handle<Target::target, false>), Binding()); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fattn_recordable_##name, (Handle<Target::target, true>),   \
                                Binding());
JAX_FATTN_TARGETS(DEFINE)

using cudnn::Plans;

extern "C" void set_hardware(int sm, int version, int mebibytes) {
  architecture = sm, cudnn_version = version, memory_bytes = size_t(mebibytes) << 20;
}

extern "C" void set_build_digest(const char* digest) { build_digest = digest; }
extern "C" void clear_plans() { Plans().Clear(); }
extern "C" size_t count_launches() { return Plans().Info().hits; }

extern "C" const char* describe_plans() {
  static std::string text;
  text.clear();
  for (const auto& plan : Plans().Launched()) text += Describe(plan->problem()) + "\n";
  return text.c_str();
}

}  // namespace jax_fattn
