// Runs a call on cuDNN: finds the plans, takes the workspace and enqueues the kernels.
#ifndef XLA_FFI_CUDNN_EXECUTOR_H_
#define XLA_FFI_CUDNN_EXECUTOR_H_

#include "xla_ffi/cudnn/call.h"
#include "xla_ffi/cudnn/graph.h"
#include "xla_ffi/cudnn/plan_cache.h"
#include "xla_ffi/runtime/compiler.h"
#include "xla_ffi/runtime/workspace.h"

namespace jax_fattn::cudnn {

inline constexpr int kOldestArchitecture = 80;

PlanCache<Plan>& Plans();

// The small kernels that run around cuDNN's.
Variant KernelsAroundCudnn(int architecture);

// On the current device. A failure throws std::runtime_error, which names the problem in hand.
void Run(const Call& call, Stream stream, const Workspace& workspace);

}  // namespace jax_fattn::cudnn

#endif  // XLA_FFI_CUDNN_EXECUTOR_H_
