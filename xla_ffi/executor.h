// Runs a decoded call: finds the plans, takes the workspace and enqueues the kernels.
#ifndef XLA_FFI_EXECUTOR_H_
#define XLA_FFI_EXECUTOR_H_

#include <cstddef>
#include <functional>

#include "xla_ffi/call.h"
#include "xla_ffi/cudnn_graph.h"
#include "xla_ffi/libraries.h"
#include "xla_ffi/plan_cache.h"

namespace jax_fattn {

PlanCache<Plan>& Plans();

// Where a call's workspace comes from: `data` if that is large enough.
struct Workspace {
  void* data = nullptr;
  size_t bytes = 0;
  // Gives device memory that lasts until the enqueued work is done, or null.
  std::function<void*(size_t bytes)> allocate;
};

// Every failure comes back as an error that names the problem, the reason, the GPU and versions.
xla::ffi::Error Execute(Target target, xla::ffi::RemainingArgs args,
                        xla::ffi::RemainingRets results, xla::ffi::Dictionary attributes,
                        Stream stream, const Workspace& workspace) noexcept;

}  // namespace jax_fattn

#endif  // XLA_FFI_EXECUTOR_H_
