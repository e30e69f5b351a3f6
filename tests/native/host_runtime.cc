// Stands in for the CUDA driver, so that the real handlers and small kernels run on the CPU.
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <string>

#include "tests/native/host_floats.h"
#include "xla_ffi/capture.h"
#include "xla_ffi/executor.h"
#include "xla_ffi/hopper/backward.h"

#define __device__
#define __global__
#define __grid_constant__
constexpr struct {
  int x;
} blockIdx{0}, threadIdx{0}, blockDim{1}, gridDim{1};
#include "xla_ffi/kernels.cu"

struct CUkern_st {
  void (*run)(const void* params);
};

namespace jax_fattn {
namespace {

namespace ffi = xla::ffi;

template <typename Params, void (*kernel)(Params)>
std::pair<const std::string, CUkern_st> Entry() {
  return {Params::kName, {[](const void* params) { kernel(*static_cast<const Params*>(params)); }}};
}

template <Target target>
ffi::Error Handle(ffi::RemainingArgs args, ffi::RemainingRets results, ffi::Dictionary attributes) {
  // All ones are NaN in every type, which shows whatever is read before it is written.
  for (size_t i = 0; i < results.size(); ++i) {
    auto result = *results.get<ffi::AnyBuffer>(i);
    std::memset(result->untyped_data(), 0xff, result->size_bytes());
  }
  std::unique_ptr<char[]> scratch;
  const auto allocate = [&](size_t bytes) {
    scratch = std::make_unique<char[]>(bytes);
    return std::memset(scratch.get(), 0xff, bytes);
  };
  return Execute(target, args, results, attributes, nullptr, {nullptr, 0, allocate});
}

template <Target target>
ffi::Error HandleRecordable(ffi::Result<ffi::AnyBuffer>, ffi::RemainingArgs args,
                            ffi::RemainingRets results, ffi::Dictionary attributes) {
  return Handle<target>(args, results, attributes);
}

auto Binding() { return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs(); }
auto RecordableBinding() {
  return ffi::Ffi::Bind().Ret<ffi::AnyBuffer>().RemainingArgs().RemainingRets().Attrs();
}

}  // namespace

ScopedContext::ScopedContext(Stream) {}
ScopedContext::~ScopedContext() = default;
BorrowedHandle::BorrowedHandle(int device, Stream) : device_(device) {}
BorrowedHandle::~BorrowedHandle() = default;
Capture::Capture(Stream) {}
Capture::~Capture() = default;
void Capture::Retain(std::shared_ptr<const void>) const {}
void* Capture::Allocate(size_t) const { return nullptr; }
void FreeReleasedResources() {}
bool hopper::CanRun(const Call&) { return false; }
size_t hopper::WorkspaceBytes(const Call&) { return 0; }
void hopper::Run(const Call&, void*, Stream) {}
int CurrentDevice() { return 0; }
size_t DeviceMemoryBytes() { return size_t{1} << 34; }
bool HasNvrtc() { return true; }
std::string DescribeEnvironment() { return "the host stand-in"; }
void ZeroBytes(void* data, size_t bytes, Stream) { std::memset(data, 0, bytes); }
void LaunchKernel(Kernel kernel, int64_t, const void* params, Stream) { kernel->run(params); }

Kernel FindKernel(const char* name) {
  static std::map<std::string, CUkern_st> kernels = {
      Entry<PrepareLaunch, prepare_launch>(), Entry<ClearDeadTokens, clear_dead_tokens>(),
      Entry<ClearMaskedRows, clear_masked_rows>(), Entry<RepackResidual, repack_residual>(),
      Entry<AccumulateDBias, accumulate_dbias>()};
  return &kernels.at(name);
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fattn_forward_v1, Handle<Target::kForward>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fattn_backward_v1, Handle<Target::kBackward>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fattn_paged_v1, Handle<Target::kPaged>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fattn_recordable_forward_v1, HandleRecordable<Target::kForward>,
                              RecordableBinding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fattn_recordable_backward_v1, HandleRecordable<Target::kBackward>,
                              RecordableBinding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fattn_recordable_paged_v1, HandleRecordable<Target::kPaged>,
                              RecordableBinding());

extern "C" void clear_plans() { Plans().Clear(); }
extern "C" size_t count_launches() { return Plans().Info().hits + Plans().Info().misses; }

extern "C" const char* describe_plans() {
  static std::string text;
  text.clear();
  for (const auto& plan : Plans().Plans()) text += Describe(plan->problem()) + "\n";
  return text.c_str();
}

}  // namespace jax_fattn
