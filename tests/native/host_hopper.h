// What the stand-ins for the Hopper engine's kernels share: visibility, and a list of their calls.
#ifndef TESTS_NATIVE_HOST_HOPPER_H_
#define TESTS_NATIVE_HOST_HOPPER_H_

#include <algorithm>
#include <mutex>
#include <string>

#include "xla_ffi/kernels/common/mask.h"
#include "xla_ffi/kernels/common/sequences.h"
#include "xla_ffi/runtime/types.h"

namespace jax_fattn::hopper {

// The keys that the query at `position` of its sequence sees, counted from the row's start.
inline Extent InBand(const Sequences& all, int64_t row, int64_t position, const Extent& queries,
                     const Extent& keys) {
  const Band band = all.BandOf(row);
  const int64_t diagonal = position + (all.bottom_right ? keys.length - queries.length : 0);
  const int64_t first = std::max<int64_t>(diagonal - band.left, 0);
  return {keys.start + first, std::min(diagonal + band.right + 1, keys.length) - first};
}

// As the kernels decide it: an empty cell hides a pair and a full one shows it, whatever else says.
// `held` is the side that is cut into strips.
inline bool IsUnmasked(const Mask& mask, Side held, int head, int query, int key, bool ids_agree) {
  if (!mask.cells.data) return ids_agree;
  const auto line = [&](const auto& all, int i) { return all.Line(all.IndexOf(head), i); };
  const int strip = (held == kQuerySide ? query : key) / kStripTokens;
  const int cell = (held == kQuerySide ? key : query) >> mask.cell_shift;
  const CellWord word = line(mask.cells, strip)[cell / 32];
  if (!(word.some >> cell % 32 & 1)) return false;
  if (word.full >> cell % 32 & 1) return true;
  if (mask.bits.data && !(line(mask.bits, query / 16)[key] >> query % 16 & 1)) return false;
  if (mask.blocks.data) {
    const int column = std::min(key / mask.block_columns, mask.blocks.width - 1);
    if (!line(mask.blocks, query / mask.block_rows)[column]) return false;
  }
  bool is_in_range = !mask.ranges.data;
  for (int i = 0; mask.ranges.data && i < mask.ranges.width; i += 2)
    is_in_range |= line(mask.ranges, query)[i] <= key && key < line(mask.ranges, query)[i + 1];
  return is_in_range && ids_agree;
}

inline std::mutex calls_mutex;
inline std::string calls;

// In the words of cudnn::Describe.
template <typename AnyConfiguration, typename AnyCall>
void Record(const std::string& direction, const AnyConfiguration& configuration,
            const AnyCall& call, const std::string& rest) {
  using std::to_string;
  const Sequences& s = call.sequences;
  std::lock_guard<std::mutex> lock(calls_mutex);
  calls += direction + " " + Name(configuration.type) + " batch=" + to_string(call.rows) +
           " heads=" + to_string(call.kv_heads * call.group) + "/" + to_string(call.kv_heads) +
           " queries=" + to_string(s.tokens[kQuerySide]) +
           " keys=" + to_string(s.tokens[kKeySide]) +
           " head_size=" + to_string(configuration.head_size) +
           (s.left == kOpen ? "" : " left=" + to_string(s.left)) +
           (s.right == kOpen ? "" : " right=" + to_string(s.right)) +
           (s.window.data ? " window" : "") + (s.bottom_right ? " bottom_right" : "") +
           (s.lengths[kQuerySide].data || s.lengths[kKeySide].data ? " lengths" : "") +
           (s.spans.data ? " ragged" : "") + rest + "\n";
}

template <typename EitherCall>
void Record(const std::string& direction, const EitherCall& call) {
  const std::string ids = call.ids.data ? " segment_ids" : "";
  Record(direction, call.configuration, call, ids + (call.mask.cells.data ? " mask" : ""));
}

}  // namespace jax_fattn::hopper

#endif  // TESTS_NATIVE_HOST_HOPPER_H_
