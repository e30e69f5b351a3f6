// Decodes the Hopper engine's targets. No export holds them, so they may change in any release.
#ifndef XLA_FFI_HANDLERS_HOPPER_CALL_H_
#define XLA_FFI_HANDLERS_HOPPER_CALL_H_

#include "xla_ffi/handlers/frame.h"
#include "xla_ffi/hopper/call.h"

namespace jax_fattn::hopper {

// In attributes, so that it is known before there are any buffers.
inline Configuration DecodeConfiguration(const Frame& frame) {
  const bool is_half = frame.Attribute<std::string_view>("dtype") == Name(Type::kF16);
  return {is_half ? Type::kF16 : Type::kBF16, frame.Attribute<int64_t>("head_size")};
}

// Operands: query, key, value, out, residual, dout, and those that are named.
// Results: dquery, dkey, dvalue. A query is shown as [*batch, kv_heads, group, tokens, features].
inline Call DecodeBackward(const Frame& frame) {
  const ffi::AnyBuffer query = frame.Operand(0), key = frame.Operand(1);
  Require(query.element_count() > 0 && key.element_count() > 0, "an operand is empty");
  Call call{};
  call.configuration = DecodeConfiguration(frame);
  Require(
      call.configuration.type == TypeOf(query) && call.configuration.head_size == FromEnd(query, 1),
      "the configuration does not match the query");
  call.kv_heads = FromEnd(query, 4), call.group = FromEnd(query, 3);
  call.sequences.tokens[kQuerySide] = FromEnd(query, 2);
  call.sequences.tokens[kKeySide] = FromEnd(key, 2);
  call.rows = key.element_count() / (call.kv_heads * FromEnd(key, 2) * FromEnd(key, 1));
  call.scale = frame.Attribute<double>("scale");
  DecodeBand(frame, call.sequences);

  call.query = Bytes(query), call.key = Bytes(key), call.value = Bytes(frame.Operand(2));
  call.out = Bytes(frame.Operand(3)), call.dout = Bytes(frame.Operand(5));
  call.residual = static_cast<float*>(frame.Operand(4).untyped_data());
  frame.ForNamedOperands(6, [&](std::string_view name, const ffi::AnyBuffer& buffer) {
    if (name == "dresidual") {
      call.dresidual = static_cast<float*>(buffer.untyped_data());
    } else if (name == "ids") {
      call.ids = PerRow(buffer, call.rows);
    } else {
      Require(DecodeExtents(name, buffer, call.rows, call.sequences), "an unknown operand");
    }
  });
  call.dquery = Bytes(frame.Result(0)), call.dkey = Bytes(frame.Result(1));
  call.dvalue = Bytes(frame.Result(2));
  Require(call.IsSupported(), "the Hopper engine does not take this type or these sizes");
  return call;
}

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_HANDLERS_HOPPER_CALL_H_
