// One query of a problem, and the keys that it sees, by naive loops.
#pragma once

#include <algorithm>

#include "tests/native/host_floats.h"
#include "tests/native/host_mod.h"
#include "xla_ffi/launch/problem.h"

namespace jax_fattn {

// As the kernels decide it: an empty cell hides a pair and a full one shows it, whatever else says.
// `held` is the side that is cut into strips.
// `is_allowed` is what the ids and the mask_mod say.
inline bool IsUnmasked(const Mask& mask, Side held, int head, int query, int key, bool is_allowed) {
  const auto line = [&](const auto& all, int i) { return all.Line(all.IndexOf(head), i); };
  const bool has_bit = !mask.bits.data || line(mask.bits, query / 16)[key] >> query % 16 & 1;
  if (!mask.cells.data) return has_bit && is_allowed;
  const int strip = (held == kQuerySide ? query : key) / kStripTokens;
  const int cell = (held == kQuerySide ? key : query) >> mask.cell_shift;
  const CellWord word = line(mask.cells, strip)[cell / 32];
  if (!(word.some >> cell % 32 & 1)) return false;
  if (word.full >> cell % 32 & 1) return true;
  if (!has_bit) return false;
  if (mask.blocks.data) {
    const int column = std::min(key / mask.block_columns, mask.blocks.width - 1);
    if (!line(mask.blocks, query / mask.block_rows)[column]) return false;
  }
  bool is_in_range = !mask.ranges.data;
  for (int i = 0; mask.ranges.data && i < mask.ranges.width; i += 2)
    is_in_range |= line(mask.ranges, query)[i] <= key && key < line(mask.ranges, query)[i + 1];
  return is_in_range && is_allowed;
}

inline int RemainderShift(Type type) { return type == Type::kF16 ? 5 : 8; }

// `rounded` has the vector already. `to` may be null.
inline void PutRemainders(const Problem& p, const char* rounded, signed char* to, int64_t vector,
                          const Floats& x) {
  for (int64_t d = 0, at = vector * p.value_size; to && d < p.value_size; ++d, ++at) {
    const int bits = BitCast<int>(x[d]) - BitCast<int>(Load(rounded, at, p.type));
    to[at] = Clamp(std::lround(std::ldexp(bits, -RemainderShift(p.type))), -128, 127);
  }
}

inline Floats WideOutput(const Problem& p, int64_t vector) {
  Floats out = LoadVector(p.out, vector * p.value_size, p.value_size, p.type);
  for (int64_t d = 0; p.remainders.out && d < p.value_size; ++d) {
    const int bits = p.remainders.out[vector * p.value_size + d] * (1 << RemainderShift(p.type));
    out[d] = BitCast<float>(BitCast<int>(out[d]) + bits);
  }
  return out;
}

class Query {
 public:
  struct Pair {
    int64_t key, vector;  // The second is in the arrays of keys and values.
    float logit, derivative, kept;
    int distance;
    float unmodded = 0, mod_derivative = 1;
    float bend = 0;     // The cap's second derivative over its first.
    int64_t entry = 0;  // This is its place in a list of keys.
  };

  // `head` is counted over all rows. The mask's strips are of the side that is `held`.
  Query(const Problem& p, Side held, int64_t head, int64_t token)
      : vector((head / p.heads() * p.q_len + token) * p.heads() + head % p.heads()),
        scalar(head * p.q_len + token),
        p_(p),
        head_(head),
        token_(token),
        row_(head / p.heads()),
        index_(p.sequences.IndexAt(row_, token, kQuerySide)),
        sequence_(p.page_table.data ? row_ * p.sequences.per_row + index_ : row_),
        query_(LoadVector(p.query, vector * p.head_size, p.head_size, p.type)),
        scale_(p.score.scale * OfSequence(p.score.scales, 0) * OfSequence(p.descale, 0) *
               OfSequence(p.descale, 1) * OfSequence(p.cache_factors, 2 * (head % p.heads()))) {
    if (p.lists.indices) {
      AddListedKeys();
      return;
    }
    const Sequences& all = p.sequences;
    const Extent queries = all.Get(row_, index_, kQuerySide),
                 keys = all.Get(row_, index_, kKeySide);
    const int64_t position = token - queries.start;
    if (position < 0 || position >= queries.length) return;
    const auto [begin, end] =
        all.EdgesOf<int64_t>(sequence_, queries.length, keys.length).KeysOf(position);
    for (int64_t j = std::max<int64_t>(begin, 0); j < std::min(end, keys.length); ++j) {
      const int64_t key = keys.start + j;
      if (IsHiddenDraft(position, j - (keys.length - queries.length))) continue;
      // The decoding kernel then asks only about the group's first query.
      if (!(p.is_key_mask
                ? IsUnmasked(p.mask, held, head - head % p.group, 0, key, true)
                : IsUnmasked(p.mask, held, head, token, key, DoIdsAgree(key) && IsShownByMod(key))))
        continue;
      Add(key, std::abs(token + p.score.Shift(queries, keys) - key));
    }
  }

  Floats Key(const Pair& pair) const {
    return Stored(p_.key, pair, p_.stored_sizes[0], p_.head_size);
  }
  Floats Value(const Pair& pair) const {
    return Stored(p_.value, pair, p_.stored_sizes[1], p_.value_size);
  }
  Floats DOut() const {
    return LoadVector(p_.dout, vector * p_.value_size, p_.value_size, p_.type);
  }
  // `ds` is the gradient of the pair's logit.
  void AddToTerms(const Pair& pair, float ds) const {
    if (mods_) mods_->add_to_gradients(p_.score, At(pair.key), pair.unmodded, ds, has_exact_sums_);
  }
  // This is the share of the logit's tangent that does not come from the dot product.
  float TangentOfAddends(const Pair& pair) const {
    const portable::Tangents& t = p_.tangents;
    const float bias =
        t.bias.data ? Load(t.bias.Line(t.bias.IndexOf(head_), token_), pair.key, bias_type_) : 0;
    return pair.mod_derivative * (bias - (t.slopes ? t.slopes[head_] : 0) * pair.distance) +
           (mods_ ? mods_->tangent(p_.score, At(pair.key), pair.unmodded) : 0);
  }
  const Floats& query() const { return query_; }
  float scale() const { return scale_; }
  float value_factor() const {
    return OfSequence(p_.cache_factors, 2 * (head_ % p_.heads()) + 1) * OfSequence(p_.descale, 2);
  }

  const int64_t vector, scalar;
  std::vector<Pair> pairs;
  bool is_shown = false;  // Its bias leaves some key unmasked.

 private:
  Floats Stored(const char* all, const Pair& pair, int64_t stored_size, int64_t size) const {
    Floats x = LoadVector(all, pair.vector * stored_size, std::min(stored_size, size), p_.stored);
    return x.resize(size), x;
  }

  float OfSequence(const RowValues& all, int64_t index) const {
    return all.data ? BitCast<float>(all.data[sequence_ * all.stride + index]) : 1;
  }

  bool IsHiddenDraft(int64_t position, int64_t draft) const {
    return p_.drafts && draft >= 0 && std::max(draft, position) < p_.draft_tokens &&
           !p_.drafts[sequence_ * p_.drafts_stride + position * p_.draft_tokens + draft];
  }

  HostPair At(int64_t key) const {
    return {int(sequence_ + p_.score.first_head / p_.heads()), int(head_ % p_.heads()), int(token_),
            int(key)};
  }

  bool IsShownByMod(int64_t key) const { return !mods_ || mods_->is_shown(p_.mask.mod, At(key)); }

  bool DoIdsAgree(int64_t key) const {
    const int32_t* ids = p_.ids.data + row_ * p_.ids.stride;
    const bool has_one_side = !p_.mask.cells.data && !p_.dout;
    return !p_.ids.data || (ids[key] >= 0 && ids[key] == ids[token_ + !has_one_side * p_.kv_len]);
  }

  float Bias(int64_t key) const {
    const auto line = [&](const auto& all) {
      return all.Line(all.IndexOf(p_.score.first_head + head_), token_);
    };
    if (p_.score.kept_keys.data && !line(p_.score.kept_keys)[key]) return -INFINITY;
    return p_.score.bias.data ? Load(line(p_.score.bias), key, bias_type_) : 0;
  }

  Type BiasType() const {
    const std::string_view name = p_.config.Text("BIAS");
    return name == "Float32" ? Type::kF32 : name == "Float16" ? Type::kF16 : Type::kBF16;
  }

  void AddListedKeys() {
    const int64_t list = head_ / p_.group * p_.q_len + token_;
    const int size = std::max(p_.config["BLOCK_SIZE"], 1);
    for (int64_t slot = 0; slot < (p_.lists.ends ? p_.lists.ends[list] : p_.list_entries); ++slot) {
      const int64_t entry = list * p_.list_entries + slot, index = p_.lists.indices[entry];
      for (int j = 0; index >= 0 && j < size; ++j) {
        const uint32_t* bits = p_.lists.bits;
        if (bits && !(bits[entry * CeilDiv(size, 32) + j / 32] >> j % 32 & 1)) continue;
        Add(index * size + j, 0, slot);
      }
    }
  }

  void Add(int64_t key, int distance, int64_t entry = 0) {
    const RowValues table = p_.lists.indices ? RowValues() : p_.page_table;
    const int64_t page =
        table.data ? table.data[sequence_ * table.stride + key / p_.page_size] : row_;
    const int64_t place = table.data
                              ? Clamp(page, 0, p_.pages - 1) * p_.page_size + key % p_.page_size
                              : !p_.is_paged * row_ * p_.kv_len + key;
    Pair pair{key, place * p_.kv_heads + head_ % p_.heads() / p_.group, 0, 1, 1, distance};
    pair.logit = scale_ * Dot(query_, Key(pair)), pair.entry = entry;
    if (const double cap = cap_) {
      const double capped = std::tanh(pair.logit / cap);
      pair.logit = cap * capped, pair.derivative = 1 - capped * capped,
      pair.bend = -2 * capped / cap;
    }
    const float bias = Bias(key);
    const float slope =
        p_.score.slopes ? p_.score.slopes[sequence_ * p_.heads() + head_ % p_.heads()] : 0;
    pair.logit += bias - slope * distance, is_shown |= !(bias < kMaskingBias);
    pair.unmodded = pair.logit;
    if (mods_) pair.logit = mods_->score(p_.score, At(key), pair.logit, pair.mod_derivative);
    if (const Dropout& dropout = p_.dropout; dropout.seeds) {
      const Seeds seeds = dropout.seeds[head_];
      pair.kept = dropout.kept_factor * dropout.Keeps(DropoutWord(seeds, kQuerySide, token_),
                                                      DropoutWord(seeds, kKeySide, key));
    }
    if (pair.logit != -INFINITY) pairs.push_back(pair);
  }

  const Problem& p_;
  const int64_t head_, token_, row_, index_, sequence_;
  const Floats query_;
  const float scale_;
  const float cap_ =
      p_.config.Text("SOFT_CAP").empty() ? 0 : p_.score.constants[p_.config["SOFT_CAP"]];
  const Type bias_type_ = BiasType();
  const HostMods* const mods_ = HostModsOf(p_.config);
  const bool has_exact_sums_ = p_.config["HAS_EXACT_SUMS"];
};

}  // namespace jax_fattn
