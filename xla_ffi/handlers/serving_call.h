// Decodes the decode kernel's target. No export holds it, so it may change in any release.
#pragma once

#include "xla_ffi/handlers/hopper_call.h"
#include "xla_ffi/launch/serving_call.h"

namespace jax_fattn::hopper::decode {

inline Configuration DecodeConfiguration(const Frame& frame) {
  const auto t = frame.Attribute<ffi::Span<const int64_t>>("tiling");
  Require(t.size() == 6, "a tiling has six numbers");
  return {DecodeType(frame),
          DecodeType(frame, "stored"),
          frame.Attribute<int64_t>("head_size"),
          frame.Attribute<int64_t>("value_size"),
          frame.Attribute<double>("soft_cap") > 0,
          frame.HasOperand("slopes"),
          frame.Attribute<bool>("shares_pool"),
          {int(t[0]), int(t[1]), int(t[2]), int(t[3]), int(t[4]), int(t[5])},
          frame.HasOperand("scales"),
          frame.Attribute<bool>("keeps_remainders"),
          frame.Attribute<bool>("has_few_vectors")};
}

// Operands: query, key, value, and those that are named.
// A paged call shows the key/value heads before the batch, and a dense one after it.
inline Call Decode(const Frame& frame) {
  Call call{DecodeConfiguration(frame), {}};
  Params& p = call.params;
  const ffi::AnyBuffer query = frame.Operand(0), key = frame.Operand(1);
  Require(query.element_count() > 0 && key.element_count() > 0, "an operand is empty");
  Require(call.configuration.type == TypeOf(query) && call.configuration.stored == TypeOf(key) &&
              call.configuration.head_size == FromEnd(key, 1),
          "the configuration does not match the query and the key");
  const int64_t query_vectors = query.element_count() / FromEnd(query, 1);
  p.kv_heads = FromEnd(key, frame.Attribute<bool>("is_paged") ? 4 : 3);
  p.group = FromEnd(query, 3), p.q_len = FromEnd(query, 2);
  const int64_t page_size = FromEnd(key, 2);
  const int64_t tokens = key.element_count() / FromEnd(key, 1) / p.kv_heads;
  Require(query_vectors <= 1 << 30 && tokens <= kLargestInt,
          "a device's share has over 2**30 vectors. Split the call");
  p.rows = query_vectors / (p.kv_heads * p.group * p.q_len), p.pages = tokens / page_size;
  p.page_size = Divisor::Of(page_size);
  p.value_size = call.configuration.value_size;
  p.sequences.tokens[kQuerySide] = p.q_len, p.sequences.tokens[kKeySide] = page_size;
  p.scale = frame.Attribute<double>("scale"), p.soft_cap = frame.Attribute<double>("soft_cap");
  p.has_fixed_split = frame.Attribute<bool>("reproducible");
  DecodeBand(frame, kOpen, p.sequences);
  p.query = Bytes(query), p.key = Bytes(key), p.value = Bytes(frame.Operand(2));

  // Spans come before all that has an entry for each sequence.
  frame.ForNamedOperands(3, [&](std::string_view name, const ffi::AnyBuffer& buffer) {
    if (name == "sinks") {
      p.sinks = FloatsIn(buffer);
    } else if (name == "page_table") {
      p.table = PerRow(buffer, call.sequences());
      p.sequences.tokens[kKeySide] *= FromEnd(buffer, 1);
    } else if (name == "cache_factors") {
      p.factors = PerRow(buffer, call.sequences());
    } else if (name == "scales") {
      p.scales = PerRow(buffer, call.sequences());
    } else if (name == "slopes") {
      p.slopes = PerRow(buffer, call.sequences());
      p.counts_from_end = frame.Attribute<bool>("counts_from_end");
    } else if (name == "new_token_mask") {
      p.drafts = reinterpret_cast<const uint8_t*>(Bytes(buffer));
      p.drafts_stride = buffer.element_count() / call.sequences();
      p.draft_tokens = FromEnd(buffer, 1);
    } else {
      Require(DecodeExtents(name, buffer, call.sequences(), p.sequences), "an unknown operand");
    }
  });
  Require(IsFp8(call.configuration.stored) == (p.factors.data != nullptr), "FP8 lacks factors");
  DecodeForwardResults(frame, /*finds_max=*/false, p);
  return call;
}

}  // namespace jax_fattn::hopper::decode
