// What a call does at each of XLA's stages. Loading waits for the device while it holds a lock of
// the driver's. Beside a collective that awaits another GPU's launch, that is a deadlock. So it is
// done before any GPU of the program starts, and for every branch.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "xla_ffi/cudnn/executor.h"
#include "xla_ffi/handlers/frame.h"
#include "xla_ffi/handlers/overlap.h"
#include "xla_ffi/handlers/scratch.h"

namespace jax_fattn {

// The state of one call in one compiled program, which lasts as long as the program and its work.
// XLA cannot store it, and so instantiates the call again when it loads a program.
class CallSite {
 public:
  static inline ffi::TypeId id;

  struct OnDevice {
    std::mutex loading;
    std::atomic<bool> was_tried = false, is_loaded = false;
    cudnn::HeldPlans plans;
    std::atomic<Stream> main_stream = nullptr;
    LastingMemory lasting;
    LoopWatch loops;
  };

  OnDevice& On(int device) {
    const std::lock_guard<std::mutex> lock(mutex_);
    return devices_[device];
  }

 private:
  std::mutex mutex_;
  std::map<int, OnDevice> devices_;
};

// What XLA gives a handler. Making a Frame of it takes longer than most stages do.
struct RawCall {
  Target target;
  bool is_recordable;
  ffi::RemainingArgs args;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;

  Frame frame() const { return Frame::Of(args, results, attributes, is_recordable); }
};

// While a program is compiled or read from a cache: compiles our kernels. If the process has only
// one GPU, it loads the call too.
ffi::ErrorOr<std::unique_ptr<CallSite>> Instantiate(const RawCall& call);

// XLA calls this before each execution, and before its GPUs meet: loads the call. A failure is left
// for Execute to report, since the call may be in a branch that is never taken.
ffi::Error Prepare(const RawCall& call, ffi::Context context, int device);

// XLA calls this before each execution: the only stage that is sure to be given the device's main
// stream.
ffi::Error Initialize(const RawCall& call, ffi::Context context, int device, Stream main);

ffi::Error Execute(const RawCall& call, ffi::Context context, int device, Stream stream);

}  // namespace jax_fattn
