#include "xla_ffi/handlers/stages.h"

#include <optional>

#include "xla_ffi/handlers/dispatch.h"
#include "xla_ffi/runtime/streams.h"

namespace jax_fattn {
namespace {

// JAX's compilation cache gives no state to the v1 calls of a program that a release without states
// compiled. All those share this one, which holds their plans for good.
CallSite& SharedSite() {
  static auto* const site = new CallSite;
  return *site;
}

CallSite& SiteOf(const ffi::Context& context) {
  const auto own = context.get<ffi::State<CallSite>>();
  return own.has_value() ? **own : SharedSite();
}

// The device must be current.
void LoadOnce(const RawCall& call, CallSite& site, int device) {
  CallSite::OnDevice& here = site.On(device);
  const std::lock_guard<std::mutex> lock(here.loading);
  if (here.is_loaded) return;
  const bool is_own = &site != &SharedSite();
  here.was_tried = is_own;
  const RelaxedRecording relaxed;
  here.plans.merge(Load(call.target, call.frame()));
  here.is_loaded = is_own;
}

template <typename Work>
ffi::Error Reporting(const Work& work) {
  try {
    work();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return Failure(error.what());
  } catch (...) {
    return Failure("unknown failure");
  }
}

// This is for work that Execute does again if it has failed.
template <typename Work>
void Attempt(const Work& work) {
  try {
    work();
  } catch (...) {
  }
}

}  // namespace

ffi::ErrorOr<std::unique_ptr<CallSite>> Instantiate(const RawCall& call) {
  try {
    RefuseOtherBuilds(call.target, call.frame());
  } catch (const std::exception& error) {
    return ffi::Unexpected(ffi::Error::InvalidArgument("jax_fattn: " + std::string(error.what())));
  }
  auto site = std::make_unique<CallSite>();
  // The program may be meant for another machine, and this one have no driver.
  Attempt([&] {
    const std::vector<int> devices = ActiveDevices();
    for (int device : devices) CompileFor(ArchitectureOf(device), call.target, call.frame());
    if (devices.size() != 1) return;
    const ScopedContext scope(devices[0]);
    LoadOnce(call, *site, devices[0]);
  });
  return site;
}

ffi::Error Prepare(const RawCall& call, ffi::Context context, int device) {
  CallSite& site = SiteOf(context);
  if (site.On(device).was_tried) return ffi::Error::Success();
  Attempt([&] {
    const ScopedContext scope(device);
    LoadOnce(call, site, device);
  });
  return ffi::Error::Success();
}

ffi::Error Initialize(const RawCall&, ffi::Context context, int device, Stream main) {
  CallSite::OnDevice& here = SiteOf(context).On(device);
  here.main_stream = main;
  here.loops.BeginRun();
  return Reporting([&] { LastingMemory::FreeAbandoned(context, main); });
}

ffi::Error Execute(const RawCall& call, ffi::Context context, int device, Stream stream) {
  std::optional<ScopedContext> scope;  // Outlives a failure, whose message names the GPU.
  return Reporting([&] {
    scope.emplace(stream);
    CallSite& site = SiteOf(context);
    CallSite::OnDevice& here = site.On(device);
    if (!here.is_loaded) LoadOnce(call, site, device);
    const RelaxedRecording relaxed;  // XLA's allocator and cuDNN may turn to the driver.
    Scratch scratch(context, stream, here.main_stream, here.lasting);
    Frame frame = call.frame();
    const bool always_copies = call.is_recordable && here.loops.MustAlwaysCopy(frame, stream);
    const auto allocate = [&](size_t bytes) { return scratch.Allocate(bytes); };
    Enqueue(call.target, std::move(frame), stream, allocate, always_copies);
  });
}

}  // namespace jax_fattn
