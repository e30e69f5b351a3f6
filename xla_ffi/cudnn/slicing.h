// Cuts a call into cuDNN launches. Most calls are one launch; the rest are cut to respect cuDNN's
// grid limit and a workspace budget, or because one stride cannot describe their bias.
#pragma once

#include <cstdint>
#include <vector>

#include "xla_ffi/cudnn/call.h"
#include "xla_ffi/cudnn/problem.h"

namespace jax_fattn::cudnn {

struct Range {
  int64_t first, count;
};

struct Slice {
  Range rows, kv_heads;
  Range sequences;  // These are among the sequences in `rows`.
  // cuDNN's batch is our heads and its heads are our rows. It walks heads first, so a bias that
  // the rows share then stays in the L2 cache.
  bool is_swapped = false;
  int64_t dbias_offset = 0;  // Slices that add to the same part of dbias are adjacent.
};

std::vector<Slice> SliceCall(const Call& call);

// The element of `operand` at which a slice starts.
int64_t SliceOffset(const Call& call, const LogitsOperand& operand, const Slice& slice);

Problem ProblemOf(const Call& call, const Slice& slice, int device);

}  // namespace jax_fattn::cudnn
