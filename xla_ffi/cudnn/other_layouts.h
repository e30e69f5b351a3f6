// The calls that are planned ahead of need, beside one with segments.
#ifndef XLA_FFI_CUDNN_OTHER_LAYOUTS_H_
#define XLA_FFI_CUDNN_OTHER_LAYOUTS_H_

#include <vector>

#include "xla_ffi/cudnn/call.h"

namespace jax_fattn::cudnn {

// The forms that `call` takes for other layouts of its segments. They are only fit for planning.
inline std::vector<Call> OtherLayouts(const Call& call) {
  std::vector<Call> others;
  for (int64_t capacity : call.other_capacities) {
    others.emplace_back(call).sequences.per_row = capacity;
  }
  return others;
}

}  // namespace jax_fattn::cudnn

#endif  // XLA_FFI_CUDNN_OTHER_LAYOUTS_H_
