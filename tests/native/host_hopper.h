// What the stand-ins for the Hopper engine's kernels share: visibility, and a list of their calls.
#ifndef TESTS_NATIVE_HOST_HOPPER_H_
#define TESTS_NATIVE_HOST_HOPPER_H_

#include <algorithm>
#include <mutex>
#include <string>

#include "tests/native/host_floats.h"
#include "xla_ffi/hopper/terms.h"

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

// Those of one query, by the key's index in its row. `head` is counted over a launch's rows.
class QueryTerms {
 public:
  QueryTerms(const TermKinds& kinds, const Terms& terms, int head, int query, const Extent& queries,
             const Extent& keys)
      : kinds_(kinds),
        terms_(terms),
        head_(head),
        query_(query),
        position_(query + terms.Shift(queries, keys)) {}

  float Addend(int key) const {
    const auto line = [&](const auto& all) {
      return all.Line(all.IndexOf(terms_.first_head + head_), query_);
    };
    if (kinds_.has_kept_keys && !line(terms_.kept_keys)[key]) return -INFINITY;
    return (kinds_.has_bias() ? Load(line(terms_.bias), key, kinds_.bias) : 0) -
           (kinds_.has_slopes ? terms_.slopes[head_] * std::abs(position_ - key) : 0);
  }

  // What dropout multiplies the weight by.
  float Kept(int key) const {
    if (!kinds_.has_dropout) return 1;
    const Seeds seeds = terms_.seeds[head_];
    return terms_.kept_factor *
           terms_.Keeps(DropoutWord(seeds, kQuerySide, query_), DropoutWord(seeds, kKeySide, key));
  }

 private:
  const TermKinds& kinds_;
  const Terms& terms_;
  const int head_, query_, position_;
};

inline std::string Describe(const RowValues& ids, const Mask& mask, const TermKinds& terms) {
  return std::string(ids.data ? " segment_ids" : "") + (mask.cells.data ? " mask" : "") +
         (terms.has_bias() ? " bias" : "") + (terms.has_kept_keys ? " kept_keys" : "") +
         (terms.has_slopes ? " alibi" : "") + (terms.has_dropout ? " dropout" : "");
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
  Record(direction, call.configuration, call,
         Describe(call.ids, call.mask, call.configuration.terms));
}

}  // namespace jax_fattn::hopper

#endif  // TESTS_NATIVE_HOST_HOPPER_H_
