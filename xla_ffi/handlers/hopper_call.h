// Decodes the Hopper engine's targets. No export holds them, so they may change in any release.
#pragma once

#include "xla_ffi/handlers/frame.h"
#include "xla_ffi/handlers/hopper_terms.h"
#include "xla_ffi/launch/call.h"
#include "xla_ffi/launch/forward_call.h"

namespace jax_fattn::hopper {

// What both directions begin with: query, key and value, the scale, the cap and the band.
// A query is shown as [*batch, kv_heads, group, tokens, features].
template <typename EitherCall>
void DecodeProblem(const Frame& frame, EitherCall& call) {
  const ffi::AnyBuffer query = frame.Operand(0), key = frame.Operand(1);
  Require(query.element_count() > 0 && key.element_count() > 0, "an operand is empty");
  Require(
      call.configuration.type == TypeOf(query) && call.configuration.head_size == FromEnd(query, 1),
      "the configuration does not match the query");
  call.kv_heads = FromEnd(query, 4), call.group = FromEnd(query, 3);
  call.sequences.tokens[kQuerySide] = FromEnd(query, 2);
  call.sequences.tokens[kKeySide] = FromEnd(key, 2);
  call.rows = key.element_count() / (call.kv_heads * FromEnd(key, 2) * FromEnd(key, 1));
  call.scale = frame.Attribute<double>("scale");
  call.soft_cap = frame.Attribute<double>("soft_cap");
  DecodeBand(frame, kOpen, call.sequences);
  call.query = Bytes(query), call.key = Bytes(key), call.value = Bytes(frame.Operand(2));
}

// Configurations are in attributes, so that they are known before there are any buffers.
inline forward::Configuration DecodeForwardConfiguration(const Frame& frame) {
  const auto numbers = frame.Attribute<ffi::Span<const int64_t>>("ways");
  Require(numbers.size() == 7 || numbers.size() == 14, "one or two ways have seven numbers each");
  std::vector<forward::Way> ways;
  for (const int64_t* n = numbers.begin(); n != numbers.end(); n += 7)
    ways.push_back({{int(n[0]), int(n[1]), int(n[2]), int(n[3]), int(n[4]), n[5] != 0}, n[6]});
  return {DecodeType(frame),
          frame.Attribute<int64_t>("head_size"),
          frame.Attribute<int64_t>("value_size"),
          frame.Attribute<double>("soft_cap") > 0,
          frame.Attribute<int64_t>("capacity") > 0,
          HasMask(frame),
          frame.Attribute<bool>("finds_max"),
          DecodeTermKinds(frame),
          ways,
          frame.Attribute<bool>("keeps_remainders")};
}

inline Configuration DecodeBackwardConfiguration(const Frame& frame) {
  return {DecodeType(frame),
          frame.Attribute<int64_t>("head_size"),
          frame.Attribute<int64_t>("value_size"),
          HasMask(frame),
          frame.Attribute<double>("soft_cap") > 0,
          frame.Attribute<bool>("reproducible"),
          DecodeTermKinds(frame),
          frame.Attribute<bool>("stores_dbias")};
}

// Operands: query, key, value, and those that are named.
inline forward::Call DecodeForward(const Frame& frame) {
  forward::Call call{};
  call.configuration = DecodeForwardConfiguration(frame);
  DecodeProblem(frame, call);
  call.capacity = frame.Attribute<int64_t>("capacity");
  frame.ForNamedOperands(3, [&](std::string_view name, const ffi::AnyBuffer& buffer) {
    if (name == "sinks") {
      call.sinks = FloatsIn(buffer);
    } else {
      DecodeCommonOperand(frame, name, buffer, call);
    }
  });
  Require(call.IsCountable(), "a device's share has over 2**30 vectors. Split the call");
  call.max_logits = DecodeForwardResults(frame, call.configuration.finds_max, call);
  return call;
}

// Operands: query, key, value, out, lse, dout, and those that are named.
// Results: dquery, dkey, dvalue, and for a trained bias dbias or the scalars to make it from.
inline Call DecodeBackward(const Frame& frame) {
  Call call{};
  call.configuration = DecodeBackwardConfiguration(frame);
  DecodeProblem(frame, call);
  call.out = Bytes(frame.Operand(3)), call.dout = Bytes(frame.Operand(5));
  call.lse = FloatsIn(frame.Operand(4));
  frame.ForNamedOperands(6, [&](std::string_view name, const ffi::AnyBuffer& buffer) {
    if (name == "turns") {
      DecodeMatrices(buffer, frame.Operand(0), call.tickets);
    } else if (!DecodeSaved(name, buffer, call)) {
      DecodeCommonOperand(frame, name, buffer, call);
    }
  });
  call.dquery = Bytes(frame.Result(0)), call.dkey = Bytes(frame.Result(1));
  call.dvalue = Bytes(frame.Result(2));
  if (call.configuration.stores_dbias) {
    call.dbias = Bytes(frame.Result(3));
  } else if (frame.results.size() > 3) {
    call.scalars = reinterpret_cast<QueryScalars*>(FloatsIn(frame.Result(3)));
  }
  Require(call.IsSupported(), "the Hopper engine does not take this type or these sizes");
  return call;
}

}  // namespace jax_fattn::hopper
