// What the stand-ins for the Hopper engine's kernels share: visibility, and a list of their calls.
#ifndef TESTS_NATIVE_HOST_HOPPER_H_
#define TESTS_NATIVE_HOST_HOPPER_H_

#include <algorithm>
#include <mutex>
#include <string>

#include "xla_ffi/kernels/common/sequences.h"
#include "xla_ffi/runtime/types.h"

namespace jax_fattn::hopper {

// The keys that the query at `position` of its sequence sees, counted from the row's start.
inline Extent InBand(const Sequences& band, int64_t position, const Extent& queries,
                     const Extent& keys) {
  const int64_t diagonal = position + (band.bottom_right ? keys.length - queries.length : 0);
  const int64_t first = std::max<int64_t>(diagonal - band.left, 0);
  return {keys.start + first, std::min(diagonal + band.right + 1, keys.length) - first};
}

inline std::mutex calls_mutex;
inline std::string calls;

// In the words of cudnn::Describe.
template <typename EitherCall>
void Record(const std::string& direction, const EitherCall& call) {
  using std::to_string;
  const Sequences& s = call.sequences;
  std::lock_guard<std::mutex> lock(calls_mutex);
  calls += direction + " " + Name(call.configuration.type) + " batch=" + to_string(call.rows) +
           " heads=" + to_string(call.kv_heads * call.group) + "/" + to_string(call.kv_heads) +
           " queries=" + to_string(s.tokens[kQuerySide]) +
           " keys=" + to_string(s.tokens[kKeySide]) +
           " head_size=" + to_string(call.configuration.head_size) +
           (s.left == kOpen ? "" : " left=" + to_string(s.left)) +
           (s.right == kOpen ? "" : " right=" + to_string(s.right)) +
           (s.bottom_right ? " bottom_right" : "") +
           (s.lengths[kQuerySide].data || s.lengths[kKeySide].data ? " lengths" : "") +
           (s.spans.data ? " ragged" : "") + (call.ids.data ? " segment_ids" : "") + "\n";
}

}  // namespace jax_fattn::hopper

#endif  // TESTS_NATIVE_HOST_HOPPER_H_
