// Runs a call on cuDNN: builds the plans, and later takes the workspace and enqueues the kernels.
// Both are for the current device. A failure throws std::runtime_error, which names the problem.
#pragma once

#include <memory>
#include <set>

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

using HeldPlans = std::set<std::shared_ptr<const Plan>>;

// May wait for the device. Its result must be held for as long as the call may run.
HeldPlans Load(const Call& call);

void Run(const Call& call, Stream stream, const Workspace& workspace);

}  // namespace jax_fattn::cudnn
