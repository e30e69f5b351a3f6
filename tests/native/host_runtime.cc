// Stands in for the CUDA driver, so that the real handlers and small kernels run on the CPU.
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <string>

#include "tests/native/host_floats.h"
#include "xla_ffi/cudnn/executor.h"
#include "xla_ffi/handlers/dispatch.h"
#include "xla_ffi/handlers/targets.h"
#include "xla_ffi/runtime/kernels.h"

#define __device__
#define __global__
#define __grid_constant__
constexpr struct {
  int x;
} blockIdx{0}, threadIdx{0}, blockDim{1}, gridDim{1};
#include "xla_ffi/kernels/around_cudnn/kernels.cu"

namespace jax_fattn {
namespace {

int architecture = 90;
int64_t cudnn_version = 91900;
size_t memory_bytes = 0;

template <typename Params, void (*kernel)(Params)>
std::pair<const std::string, void (*)(const void*)> Entry() {
  return {Params::kName, [](const void* params) { kernel(*static_cast<const Params*>(params)); }};
}

ffi::Error Run(Target target, const Frame& frame, void* given, size_t given_bytes) {
  // All ones are NaN in every type, which shows whatever is read before it is written.
  for (size_t i = 0; i < frame.results.size(); ++i) {
    std::memset(Bytes(frame.Result(i)), 0xff, frame.Result(i).size_bytes());
  }
  std::unique_ptr<char[]> scratch;
  const auto allocate = [&](size_t bytes) {
    scratch = std::make_unique<char[]>(bytes);
    return std::memset(scratch.get(), 0xff, bytes);
  };
  if (given) std::memset(given, 0xff, given_bytes);
  return Execute(target, frame, nullptr, {given, given_bytes, allocate});
}

template <Target target>
ffi::Error Handle(ffi::RemainingArgs args, ffi::RemainingRets results, ffi::Dictionary attributes) {
  return Run(target, {args, results, attributes}, nullptr, 0);
}

template <Target target>
ffi::Error HandleRecordable(ffi::Result<ffi::AnyBuffer> given, ffi::RemainingArgs args,
                            ffi::RemainingRets results, ffi::Dictionary attributes) {
  return Run(target, {args, results, attributes}, given->untyped_data(), given->size_bytes());
}

auto Binding() { return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs(); }
auto RecordableBinding() {
  return ffi::Ffi::Bind().Ret<ffi::AnyBuffer>().RemainingArgs().RemainingRets().Attrs();
}

}  // namespace

ScopedContext::ScopedContext(Stream) {}
ScopedContext::~ScopedContext() = default;
cudnn::BorrowedHandle::BorrowedHandle(int device, Stream) : device_(device) {}
cudnn::BorrowedHandle::~BorrowedHandle() = default;
int64_t cudnn::CudnnVersion() { return cudnn_version; }
Capture::Capture(Stream) {}
Capture::~Capture() = default;
void Capture::Retain(std::shared_ptr<const void>) const {}
void* Capture::Allocate(size_t) const { return nullptr; }
int CurrentDevice() { return 0; }
int DeviceArchitecture() { return architecture; }
size_t DeviceMemoryBytes() { return memory_bytes; }
std::string DescribeDevice() { return "the host stand-in"; }
void ZeroBytes(void* data, size_t bytes, Stream) { std::memset(data, 0, bytes); }
std::set<int> VisibleArchitectures() { return {}; }
const std::string& CubinOf(const Variant&) { std::abort(); }
Module::Module(const Variant&, Stream) {}

void Module::Launch(const char* kernel, unsigned, unsigned, unsigned, const void* params,
                    Start) const {
  static const std::map<std::string, void (*)(const void*)> kernels = {
      Entry<PrepareLaunch, prepare_launch>(), Entry<ClearDeadTokens, clear_dead_tokens>(),
      Entry<ClearMaskedRows, clear_masked_rows>(), Entry<RepackResidual, repack_residual>(),
      Entry<AccumulateDBias, accumulate_dbias>()};
  kernels.at(kernel)(params);
}

#define DEFINE(name, target)                                                                   \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fattn_##name, Handle<Target::target>, Binding());          \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fattn_recordable_##name, HandleRecordable<Target::target>, \
                                RecordableBinding());
JAX_FATTN_TARGETS(DEFINE)

using cudnn::Plans;

extern "C" void set_hardware(int sm, int version, int mebibytes) {
  architecture = sm, cudnn_version = version, memory_bytes = size_t(mebibytes) << 20;
}

extern "C" void clear_plans() { Plans().Clear(); }
extern "C" size_t count_launches() { return Plans().Info().hits + Plans().Info().misses; }

extern "C" const char* describe_plans() {
  static std::string text;
  text.clear();
  for (const auto& plan : Plans().Plans()) text += Describe(plan->problem()) + "\n";
  return text.c_str();
}

}  // namespace jax_fattn
