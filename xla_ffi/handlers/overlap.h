// In a loop, XLA may hand a call a slice of an array as an operand, and the same slice as a result.
// Our kernels and cuDNN's would then overwrite what other blocks have yet to read.
#pragma once

#include <atomic>
#include <mutex>

#include "xla_ffi/handlers/frame.h"
#include "xla_ffi/kernels/copy_back/params.h"
#include "xla_ffi/runtime/compiler.h"
#include "xla_ffi/runtime/workspace.h"

namespace jax_fattn {

Variant CopyBackVariant(int architecture);

bool LiesOverAnOperand(const ffi::AnyBuffer& result, const Frame& frame);

// Points each result that lies over an operand at scratch memory.
CopyBack MoveResultsApart(Frame& frame, const Workspace& workspace);

// Comes after the call's kernels.
void PutResultsInPlace(const CopyBack& moved, Stream stream);

// XLA records a call anew for each turn of a loop, and all the recordings must have the same nodes.
// So one that may overlap in some turn needs the copy's kernel in all of them. That costs over a
// microsecond, which other calls are spared. XLA records those in the run after their first.
class LoopWatch {
 public:
  void BeginRun() { is_in_this_run_ = false; }

  // Ask this at each execution of a recordable call.
  bool MustAlwaysCopy(const Frame& frame, Stream stream);

 private:
  std::atomic<bool> is_in_this_run_ = false, was_ever_run_ = false, repeats_ = false;
  std::once_flag first_recording_;
  bool always_copies_ = false;
};

}  // namespace jax_fattn
