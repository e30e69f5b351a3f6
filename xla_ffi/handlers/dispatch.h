// Decodes a call and hands it to one engine. Failures throw std::exception.
#pragma once

#include <string>

#include "xla_ffi/cudnn/executor.h"
#include "xla_ffi/handlers/frame.h"
#include "xla_ffi/runtime/workspace.h"

namespace jax_fattn {

// Only the stored formats keep their meaning from one build to the next.
void RefuseOtherBuilds(Target target, const Frame& frame);

// Compiles the kernels of ours that the call needs on such a GPU. It touches no device.
void CompileFor(int architecture, Target target, const Frame& frame);

// Does all that may wait for the current device: it loads the kernels and builds cuDNN's plans.
// The result must be held for as long as the call may run.
cudnn::HeldPlans Load(Target target, const Frame& frame);

// Enqueues a call that is loaded, and waits for nothing.
void Enqueue(Target target, Frame frame, Stream stream, std::function<void*(size_t)> allocate,
             bool always_copies);

// Names the reason, the current GPU and the versions.
ffi::Error Failure(const std::string& reason);

}  // namespace jax_fattn
