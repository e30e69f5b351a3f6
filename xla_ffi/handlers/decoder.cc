#include "xla_ffi/handlers/decoder.h"

namespace jax_fattn {

namespace {

using portable::Sharing;

// Both are shown as [*batch, kv_heads, group, ., .]. Along an axis where it is not as long as the
// query, the buffer has copies of one matrix.
template <typename T>
void DecodeMatrices(const ffi::AnyBuffer& buffer, const ffi::AnyBuffer& query, Matrices<T>& to) {
  const size_t rank = query.dimensions().size();
  Require(buffer.dimensions().size() == rank, "a mask's rank is not the query's");
  to.data = static_cast<const T*>(buffer.untyped_data());
  to.lines = FromEnd(buffer, 2);
  to.width = FromEnd(buffer, 1) * ffi::ByteWidth(buffer.element_type()) / sizeof(T);
  to.count = buffer.element_count() / (FromEnd(buffer, 2) * FromEnd(buffer, 1));
  bool goes_on = false;
  for (uint32_t axis = 3, heads = 1, stride = 1; axis <= rank; ++axis) {
    const uint32_t length = FromEnd(query, axis);
    const bool differs = FromEnd(buffer, axis) == length;
    if (differs && goes_on) {
      Divisor& joined = to.axes[to.axis_count - 1].length;
      joined = Divisor::Of(joined.value * length);
    } else if (differs && length > 1) {
      Require(to.axis_count < to.kMostAxes, "a mask is shared along too many axes");
      to.axes[to.axis_count++] = {Divisor::Of(heads), Divisor::Of(length), stride};
    }
    goes_on = differs && (goes_on || length > 1);
    heads *= length, stride *= FromEnd(buffer, axis);
  }
}

// Both are shown as for DecodeMatrices.
Sharing DecodeSharing(const ffi::AnyBuffer& dbias, const ffi::AnyBuffer& query) {
  Sharing sharing{{}, 0, 1, 1};
  for (size_t axis = 3; axis <= query.dimensions().size(); ++axis) {
    uint32_t length = FromEnd(query, axis);
    if (length == 1) continue;
    const bool is_shared = FromEnd(dbias, axis) != length;
    (is_shared ? sharing.members : sharing.matrices) *= length;
    int& count = sharing.axis_count;
    if (count && sharing.axes[count - 1].is_shared == is_shared)
      length *= sharing.axes[--count].length.value;
    Require(count < Sharing::kMostAxes, "a bias is shared along too many axes");
    sharing.axes[count++] = {Divisor::Of(length), is_shared};
  }
  return sharing;
}

// It is shown as [*batch, kv_heads, group, words], or beside pages with the key/value heads first.
// It has all the rows and all the heads, or else copies of one.
Term DecodeTerm(const ffi::AnyBuffer& buffer, const Problem& p) {
  const int64_t words = FromEnd(buffer, 1);
  const int64_t heads = FromEnd(buffer, 2) * FromEnd(buffer, p.is_paged ? 4 : 3);
  const int64_t rows = buffer.element_count() / (heads * words);
  Require(heads * words >> 32 == 0, "a term is too large");
  return {static_cast<uint32_t*>(buffer.untyped_data()),
          uint32_t((p.is_paged ? rows > 1 : rows == p.rows) * heads * words),
          uint32_t((heads == p.heads()) * words)};
}

// A function's terms come in their order, and a gradient's name ends in the number of its term.
bool DecodeTerms(std::string_view name, const ffi::AnyBuffer& buffer, Problem& p) {
  constexpr std::string_view kGradient = "dterm";
  if (name.substr(0, kGradient.size()) == kGradient) {
    const size_t number = std::stoi(std::string(name.substr(kGradient.size())));
    Require(number < ModParams::kMostTerms, "a function has too many terms");
    p.score.mod_gradients[number] = DecodeTerm(buffer, p);
    p.mod_gradient_bytes[number] = buffer.size_bytes();
    return true;
  }
  if (name != "score_term" && name != "mask_term") return false;
  auto& terms = (name == "score_term" ? p.score.mod : p.mask.mod).terms;
  Term* const free = std::find_if(terms, std::end(terms), [](const Term& x) { return !x.data; });
  Require(free != std::end(terms), "a function has too many terms");
  return *free = DecodeTerm(buffer, p), true;
}

// Each is shown as [*batch, kv_heads, group, ., .], and shares rows and heads as a term does.
bool DecodeCells(const Frame& frame, std::string_view name, const ffi::AnyBuffer& buffer,
                 Problem& p) {
  mask_cells::Params& to = p.mask_cells;
  if (name == "found_kinds") return to.found = static_cast<uint8_t*>(buffer.untyped_data()), true;
  if (name == "found_bits") return to.bits = static_cast<uint16_t*>(buffer.untyped_data()), true;
  if (name != "known_kinds") return false;
  to.known = static_cast<const uint8_t*>(buffer.untyped_data()), to.cells = buffer.element_count();
  to.counts[kQuerySide] = FromEnd(buffer, 2), to.counts[kKeySide] = FromEnd(buffer, 1);
  to.shifts[kQuerySide] = frame.Attribute<int64_t>("query_shift");
  to.shifts[kKeySide] = frame.Attribute<int64_t>("key_shift");
  to.lengths[kQuerySide] = p.q_len, to.lengths[kKeySide] = p.kv_len;
  to.heads = FromEnd(buffer, 4) * FromEnd(buffer, 3), to.has_heads = to.heads == p.heads();
  to.has_rows = to.cells == p.rows * to.heads * FromEnd(buffer, 2) * FromEnd(buffer, 1);
  return true;
}

float* FloatsIn(const ffi::AnyBuffer& buffer) {
  Require(buffer.element_type() == ffi::DataType::F32, "an array of scalars is not float32");
  return static_cast<float*>(buffer.untyped_data());
}

// A query is shown as [*batch, kv_heads, group, tokens, features]. Beside pages, the key/value
// heads come before the batch.
void DecodeVectors(const Frame& frame, Problem& p) {
  const ffi::AnyBuffer query = frame.Operand(0), key = frame.Operand(1);
  Require(query.element_count() > 0 && key.element_count() > 0, "an operand is empty");
  p.query = Bytes(query), p.key = Bytes(key), p.value = Bytes(frame.Operand(2));
  p.type = TypeOf(query), p.stored = TypeOf(key);
  p.head_size = FromEnd(query, 1), p.value_size = frame.Attribute<int64_t>("value_size");
  p.stored_sizes[0] = FromEnd(key, 1), p.stored_sizes[1] = FromEnd(frame.Operand(2), 1);
  p.is_paged = frame.Attribute<bool>("is_paged");
  p.kv_heads = FromEnd(key, p.is_paged ? 4 : 3), p.group = FromEnd(query, 3);
  p.q_len = FromEnd(query, 2), p.kv_len = p.page_size = FromEnd(key, 2);
  p.rows = query.element_count() / (p.heads() * p.q_len * p.head_size);
  p.pages = key.element_count() / (p.kv_heads * p.page_size * p.stored_sizes[0]);
}

void DecodeAttributes(const Frame& frame, Problem& p) {
  p.config = {std::string(frame.Attribute<std::string_view>("config"))};
  p.other_config = {std::string(frame.AttributeOr<std::string_view>("other_config", ""))};
  p.multiprocessors = frame.Attribute<int64_t>("multiprocessors");
  p.spans = frame.AttributeOr<int64_t>("most_runs", 0);
  p.splits = frame.AttributeOr<int64_t>("splits", 1);
  p.has_fixed_split = frame.AttributeOr("has_fixed_split", false);
  p.is_key_mask = frame.AttributeOr("is_key_mask", false);
  p.step_times[0] = frame.AttributeOr<int64_t>("step_time", 1);
  p.step_times[1] = frame.AttributeOr<int64_t>("other_step_time", 1);
  DecodeBand(frame, kOpen, p.sequences);

  p.score.scale = frame.Attribute<double>("scale");
  p.score.counts_from_end = frame.Attribute<bool>("counts_from_end");
  p.score.mod.main_diagonal = frame.AttributeOr<int64_t>("score_diagonal", 0);
  p.mask.mod.main_diagonal = frame.AttributeOr<int64_t>("mask_diagonal", 0);
  const auto constants = frame.AttributeOr("constants", ffi::Span<const float>());
  Require(constants.size() <= ScoreParams::kMostConstants, "the score has too many constants");
  std::copy(constants.begin(), constants.end(), p.score.constants);
}

template <typename Field, size_t kCount>
Field* Find(std::string_view name, const std::pair<std::string_view, Field*> (&fields)[kCount]) {
  for (const auto& [own_name, field] : fields) {
    if (own_name == name) return field;
  }
  return nullptr;
}

// These need no more than their address.
bool DecodeArray(std::string_view name, const ffi::AnyBuffer& buffer, Problem& p) {
  if (char** vectors = Find<char*>(name, {{"out", &p.out},
                                          {"dout", &p.dout},
                                          {"dquery", &p.dquery},
                                          {"dkey", &p.dkey},
                                          {"dvalue", &p.dvalue},
                                          {"eight_bits", &p.eight_bits}})) {
    *vectors = Bytes(buffer);
  } else if (float** scalars = Find<float*>(name, {{"lse", &p.lse},
                                                   {"dlse", &p.dlse},
                                                   {"dquery_sum", &p.dquery_sum},
                                                   {"max_logits", &p.max_logits},
                                                   {"out_factor", &p.remainders.factor},
                                                   {"lse_remainder", &p.remainders.lse}})) {
    *scalars = FloatsIn(buffer);
  } else if (auto of_heads =
                 Find<const float*>(name, {{"sinks", &p.sinks}, {"slopes", &p.score.slopes}})) {
    *of_heads = FloatsIn(buffer);
  } else if (name == "out_remainder") {
    p.remainders.out = static_cast<signed char*>(buffer.untyped_data());
  } else if (name == "scalars") {
    p.scalars = reinterpret_cast<QueryScalars*>(FloatsIn(buffer));
  } else {
    return false;
  }
  return true;
}

bool DecodeTangents(const Frame& frame, std::string_view name, const ffi::AnyBuffer& buffer,
                    portable::Tangents& t) {
  if (char** vectors = Find<char*>(name, {{"tquery", &t.query},
                                          {"tkey", &t.key},
                                          {"tvalue", &t.value},
                                          {"tdout", &t.dout},
                                          {"tout", &t.out}})) {
    *vectors = Bytes(buffer);
  } else if (float** scalars = Find<float*>(name, {{"tslopes", &t.slopes},
                                                   {"tlse", &t.lse},
                                                   {"centres", &t.centres},
                                                   {"sink_weights", &t.sink_weights},
                                                   {"weighted_sinks", &t.weighted_sinks}})) {
    *scalars = FloatsIn(buffer);
  } else if (name == "tout_remainder") {
    t.out_remainder = static_cast<signed char*>(buffer.untyped_data());
  } else if (name == "tscalars") {
    t.scalars = reinterpret_cast<QueryScalars*>(FloatsIn(buffer));
  } else if (name == "tbias") {
    DecodeMatrices(buffer, frame.Operand(0), t.bias);
  } else {
    return false;
  }
  return true;
}

bool DecodeLists(const Frame& frame, std::string_view name, const ffi::AnyBuffer& buffer,
                 Problem& p) {
  hopper::lists::KeyLists& lists = p.lists;
  if (auto integers = Find<const int32_t*>(name, {{"indices", &lists.indices},
                                                  {"list_ends", &lists.ends},
                                                  {"sorted_indices", &lists.sorted_indices},
                                                  {"sorted_entries", &lists.sorted_entries}})) {
    *integers = static_cast<const int32_t*>(buffer.untyped_data());
    if (name == "indices") p.list_entries = FromEnd(buffer, 1);
    p.chunk_tokens = frame.Attribute<int64_t>("chunk_tokens");
  } else if (name == "list_bits") {
    lists.bits = static_cast<const uint32_t*>(buffer.untyped_data());
  } else if (name == "key_weights") {
    lists.weights = FloatsIn(buffer);
  } else {
    return false;
  }
  return true;
}

// These have a matrix for each head, or share one.
bool DecodePairs(const Frame& frame, std::string_view name, const ffi::AnyBuffer& buffer,
                 Problem& p) {
  const ffi::AnyBuffer query = frame.Operand(0);
  if (auto words = Find<Matrices<uint16_t>>(
          name, {{"bits", &p.mask.bits}, {"kept_keys", &p.score.kept_keys}})) {
    DecodeMatrices(buffer, query, *words);
  } else if (auto numbers = Find<Matrices<int32_t>>(
                 name, {{"ranges", &p.mask.ranges}, {"tickets", &p.tickets}})) {
    DecodeMatrices(buffer, query, *numbers);
  } else if (name == "cells") {
    DecodeMatrices(buffer, query, p.mask.cells);
    p.mask.cell_shift = frame.Attribute<int64_t>("cell_shift");
    p.mask.differs_within_group = p.mask_differs_within_group = FromEnd(buffer, 3) > 1;
  } else if (name == "blocks") {
    DecodeMatrices(buffer, query, p.mask.blocks);
    p.mask.block_rows = frame.Attribute<int64_t>("block_rows");
    p.mask.block_columns = frame.Attribute<int64_t>("block_columns");
  } else if (name == "bias") {
    DecodeMatrices(buffer, query, p.score.bias);
  } else if (name == "dbias") {
    DecodeMatrices(buffer, query, p.dbias);
    p.dbias_type = TypeOf(buffer), p.sharing = DecodeSharing(buffer, query);
  } else {
    return false;
  }
  return true;
}

// These have an entry for each row. Beside pages it is for each sequence, and the spans come first.
bool DecodeRows(const Frame& frame, std::string_view name, const ffi::AnyBuffer& buffer,
                Problem& p) {
  const int64_t count = p.rows * (p.is_paged ? p.sequences.per_row : 1);
  if (auto values = Find<RowValues>(name, {{"ids", &p.ids},
                                           {"scales", &p.score.scales},
                                           {"cache_factors", &p.cache_factors},
                                           {"seen_keys", &p.seen_keys},
                                           {"descale", &p.descale}})) {
    *values = PerRow(buffer, count);
  } else if (name == "page_table") {
    p.page_table = PerRow(buffer, count), p.kv_len *= FromEnd(buffer, 1);
  } else if (name == "new_token_mask") {
    p.drafts = static_cast<const uint8_t*>(buffer.untyped_data());
    p.drafts_stride = buffer.element_count() / count, p.draft_tokens = FromEnd(buffer, 1);
  } else if (name == "seeds") {
    const double rate = frame.Attribute<double>("dropout_rate");
    p.dropout = {static_cast<const Seeds*>(buffer.untyped_data()), uint32_t(rate * 0x1p32),
                 float(1 / (1 - rate))};
  } else {
    return DecodeExtents(name, buffer, count, p.sequences);
  }
  return true;
}

}  // namespace

Problem DecodeProblem(const Frame& frame) {
  Problem p;
  DecodeVectors(frame, p), DecodeAttributes(frame, p);
  const auto decode = [&](std::string_view name, const ffi::AnyBuffer& buffer) {
    Require(DecodeArray(name, buffer, p) || DecodePairs(frame, name, buffer, p) ||
                DecodeTerms(name, buffer, p) || DecodeCells(frame, name, buffer, p) ||
                DecodeTangents(frame, name, buffer, p.tangents) ||
                DecodeLists(frame, name, buffer, p) || DecodeRows(frame, name, buffer, p),
            "an unknown array");
  };
  frame.ForNamedOperands(3, decode);
  size_t index = 0;
  frame.ForNames("results", [&](std::string_view name) { decode(name, frame.Result(index++)); });

  Sequences& all = p.sequences;
  all.tokens[kQuerySide] = p.q_len, all.tokens[kKeySide] = p.kv_len;
  if (all.spans.data) p.spans = all.per_row;
  p.has_lengths = all.lengths[kQuerySide].data || all.lengths[kKeySide].data;
  p.has_ids = p.ids.data != nullptr;
  return p;
}

}  // namespace jax_fattn
