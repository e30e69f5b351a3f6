// Decodes the portable kernels' target. No export holds it, so it may change in any release.
#pragma once

#include "xla_ffi/handlers/hopper_terms.h"
#include "xla_ffi/launch/portable.h"
#include "xla_ffi/launch/soft_cap.h"

namespace jax_fattn::portable {

inline Configuration DecodeConfiguration(const Frame& frame) {
  const auto t = frame.Attribute<ffi::Span<const int64_t>>("tiling");
  const int64_t pass = frame.Attribute<int64_t>("pass");
  Require(t.size() == 5 && pass >= kForward && pass <= kDBias, "an unknown tiling or pass");
  return {Pass(pass),
          hopper::DecodeType(frame),
          frame.Attribute<int64_t>("head_size"),
          frame.Attribute<int64_t>("value_size"),
          frame.Attribute<bool>("is_exact"),
          frame.Attribute<double>("soft_cap") > 0,
          frame.Attribute<bool>("finds_max"),
          hopper::HasMask(frame),
          frame.HasOperand("bits") || frame.HasOperand("ranges") || frame.HasOperand("blocks") ||
              frame.HasOperand("ids"),
          hopper::DecodeTermKinds(frame),
          {int(t[0]), int(t[1]), int(t[2]), t[3] != 0, int(t[4])},
          frame.Attribute<bool>("is_for_hopper"),
          frame.Attribute<bool>("keeps_remainders")};
}

// Both are shown as for DecodeMatrices.
inline Sharing DecodeSharing(const ffi::AnyBuffer& dbias, const ffi::AnyBuffer& query) {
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

inline void DecodeOperand(const Frame& frame, std::string_view name, const ffi::AnyBuffer& buffer,
                          Params& p) {
  if (name == "out") {
    p.out = Bytes(buffer);
  } else if (name == "dout") {
    p.dout = Bytes(buffer);
  } else if (name == "residual") {
    p.lse = hopper::FloatsIn(buffer);
  } else if (name == "scalars") {
    p.scalars = reinterpret_cast<QueryScalars*>(hopper::FloatsIn(buffer));
  } else if (name == "sinks") {
    p.sinks = hopper::FloatsIn(buffer);
  } else if (!hopper::DecodeSaved(name, buffer, p)) {
    hopper::DecodeCommonOperand(frame, name, buffer, p);
  }
}

inline void DecodeResults(const Frame& frame, const Configuration& c, Params& p) {
  const ffi::AnyBuffer first = frame.Result(0);
  if (c.pass == kForward) {
    p.max_logits = hopper::DecodeForwardResults(frame, c.finds_max, p);
  } else if (c.pass == kDQuery) {
    p.dquery = Bytes(first);
    p.scalars = reinterpret_cast<QueryScalars*>(hopper::FloatsIn(frame.Result(1)));
  } else if (c.pass == kDKeys) {
    p.dkey = Bytes(first), p.dvalue = Bytes(frame.Result(1));
  } else {
    hopper::DecodeMatrices(first, frame.Operand(0), p.dbias);
    p.is_dbias_wide = TypeOf(first) == Type::kF32;
    p.sharing = DecodeSharing(first, frame.Operand(0));
  }
}

// Operands: query, key, value, and those that are named.
inline Call Decode(const Frame& frame) {
  Call call{DecodeConfiguration(frame), {}};
  const Configuration& c = call.configuration;
  Params& p = call.params;
  const ffi::AnyBuffer query = frame.Operand(0), key = frame.Operand(1);
  Require(query.element_count() > 0 && key.element_count() > 0, "an operand is empty");
  Require(c.type == TypeOf(query) && c.head_size == FromEnd(query, 1),
          "the configuration does not match the query");
  constexpr const char* kTooLarge = "a device's share has over 2**30 vectors. Split the call";
  Require(std::max(query.element_count(), key.element_count()) / c.head_size <= 1 << 30, kTooLarge);
  p.kv_heads = FromEnd(query, 4), p.group = Divisor::Of(FromEnd(query, 3));
  p.heads = Divisor::Of(p.kv_heads * p.group.value);
  p.sequences.tokens[kQuerySide] = p.q_len = FromEnd(query, 2);
  p.sequences.tokens[kKeySide] = p.kv_len = FromEnd(key, 2);
  p.rows = key.element_count() / (int64_t{p.kv_heads} * p.kv_len * c.head_size);
  const double scale = frame.Attribute<double>("scale"), cap = frame.Attribute<double>("soft_cap");
  p.scale = scale, p.soft_cap = cap, p.inner_scale = hopper::InnerScale(scale, cap);
  DecodeBand(frame, kOpen, p.sequences);
  p.query = Bytes(query), p.key = Bytes(key), p.value = Bytes(frame.Operand(2));
  frame.ForNamedOperands(3, [&](std::string_view name, const ffi::AnyBuffer& buffer) {
    DecodeOperand(frame, name, buffer, p);
  });
  DecodeResults(frame, c, p);

  p.sees_all = p.sequences.HidesNothing();
  const bool holds_keys = c.pass == kDKeys;
  p.held_tiles = Divisor::Of(CeilDiv(holds_keys ? p.kv_len : p.q_len, c.tiling.held()));
  p.passing_tiles = Divisor::Of(CeilDiv(holds_keys ? p.q_len : p.kv_len, c.tiling.tile));
  p.splits = Divisor::Of(frame.Attribute<int64_t>("parts"));
  p.goes_by_rows = hopper::GoesByRows(p.terms, p.rows, p.heads.value);
  Require(call.Blocks() <= kLargestInt, kTooLarge);
  return call;
}

}  // namespace jax_fattn::portable
