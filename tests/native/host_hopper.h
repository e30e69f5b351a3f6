// What the stand-ins for the Hopper engine's kernels share: visibility, and a list of their calls.
#pragma once

#include <algorithm>
#include <mutex>
#include <string>

#include "tests/native/host_floats.h"
#include "xla_ffi/kernels/attention/remainders.h"
#include "xla_ffi/launch/terms.h"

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

  float Bias(int key) const {
    const auto line = [&](const auto& all) {
      return all.Line(all.IndexOf(terms_.first_head + head_), query_);
    };
    if (kinds_.has_kept_keys && !line(terms_.kept_keys)[key]) return -INFINITY;
    return kinds_.has_bias() ? Load(line(terms_.bias), key, kinds_.bias) : 0;
  }

  int Distance(int key) const { return std::abs(position_ - key); }

  float Addend(int key) const {
    return Bias(key) - (kinds_.has_slopes ? terms_.slopes[head_] * Distance(key) : 0);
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

inline float TracedScale(const RowValues& scales, int64_t row) {
  return scales.data ? BitCast<float>(scales.data[row * scales.stride]) : 1;
}

inline int RemainderShift(Type type) { return type == Type::kF16 ? 5 : 8; }

// One query's forward. No weight is rounded, so its factor for the output is one.
class Attended {
 public:
  struct Key {
    float logit, kept;
    const Floats* value;
  };

  // `keys` is empty for a query that is masked.
  Attended(const std::vector<Key>& keys, int64_t value_size, float sink) : out_(value_size) {
    for (const Key& key : keys) peak_ = std::max(peak_, key.logit);
    if (peak_ == -INFINITY) return;
    for (const Key& key : keys) total_ += std::exp(key.logit - peak_);
    const float all = total_ + std::exp(sink - peak_);
    for (const Key& key : keys)
      AddScaled(out_, std::exp(key.logit - peak_) / all * key.kept, *key.value);
  }

  template <typename AnyCall>
  void StoreIn(const AnyCall& call, Type type, int64_t vector, int64_t scalar) const {
    const Remainders& remainders = call.remainders;
    for (size_t d = 0, at = vector * out_.size(); d < out_.size(); ++d, ++at) {
      Store(call.out, at, type, out_[d]);
      const int bits = BitCast<int>(out_[d]) - BitCast<int>(Load(call.out, at, type));
      const int steps = std::lround(std::ldexp(bits, -RemainderShift(type)));
      if (remainders.out) remainders.out[at] = std::clamp(steps, -128, 127);
    }
    const float lse = peak_ + std::log(total_);
    if (call.lse) call.lse[scalar] = lse;
    if (!remainders.factor) return;
    remainders.factor[scalar] = total_ / total_;  // NaN where it means nothing.
    remainders.lse[scalar] = (peak_ - lse) + std::log(total_);
  }

 private:
  Floats out_;
  float peak_ = -INFINITY, total_ = 0;
};

// What a backward makes of a query's saved results.
template <typename AnyCall>
QueryScalars ScalarsOf(const AnyCall& call, Type type, int64_t vector, int64_t scalar, float lse,
                       const Floats& dout) {
  if (lse == -INFINITY) return {INFINITY, 0, 0, 0};
  const auto& [steps, factor, remainder] = call.remainders;
  Floats out = LoadVector(call.out, vector * dout.size(), dout.size(), type);
  for (size_t d = 0; steps && d < out.size(); ++d) {
    const int bits = steps[vector * out.size() + d] * (1 << RemainderShift(type));
    out[d] = BitCast<float>(BitCast<int>(out[d]) + bits);
  }
  const float dlse = call.dlse ? call.dlse[scalar] : 0;
  return {lse, (factor ? factor[scalar] : 1) * Dot(dout, out) - dlse,
          remainder ? -remainder[scalar] * float(M_LOG2E) : 0, 0};
}

inline float Probability(float logit, const QueryScalars& scalars) {
  return std::exp(logit - scalars.lse) * std::exp2(scalars.log2_remainder);
}

inline std::string Describe(const RowValues& ids, const Mask& mask, const TermKinds& terms) {
  return std::string(ids.data ? " segment_ids" : "") + (mask.cells.data ? " mask" : "") +
         (terms.has_bias() ? " bias" : "") + (terms.has_kept_keys ? " kept_keys" : "") +
         (terms.has_slopes ? " alibi" : "") + (terms.has_dropout ? " dropout" : "") +
         (terms.has_scales ? " traced_scale" : "");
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
