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

// Gives device memory that lasts until the enqueued work is done, or null.
using Allocator = std::function<void*(size_t bytes)>;

// Every failure comes back as an error that names the problem, the reason, the GPU and versions.
xla::ffi::Error Execute(Target target, xla::ffi::RemainingArgs args,
                        xla::ffi::RemainingRets results, xla::ffi::Dictionary attributes,
                        Stream stream, const Allocator& allocate) noexcept;

}  // namespace jax_fattn

#endif  // XLA_FFI_EXECUTOR_H_
