// Decodes what the passes of our own kernels share, such as a bias, ALiBi and dropout.
#pragma once

#include "xla_ffi/handlers/hopper_mask.h"
#include "xla_ffi/kernels/attention/remainders.h"
#include "xla_ffi/launch/terms.h"

namespace jax_fattn::hopper {

inline Type DecodeType(const Frame& frame, std::string_view attribute = "dtype") {
  return TypeNamed(frame.Attribute<std::string_view>(attribute));
}

inline float* FloatsIn(const ffi::AnyBuffer& buffer) {
  Require(buffer.element_type() == ffi::DataType::F32, "an array of scalars is not float32");
  return static_cast<float*>(buffer.untyped_data());
}

inline TermKinds DecodeTermKinds(const Frame& frame) {
  return {DecodeType(frame, "bias_dtype"), frame.Attribute<bool>("bias_has_lines"),
          frame.HasOperand("kept_keys"),   frame.HasOperand("slopes"),
          frame.HasOperand("seeds"),       frame.HasOperand("scales")};
}

// Takes the operand into `terms`, if it is one of them.
inline bool DecodeTerms(const Frame& frame, std::string_view name, const ffi::AnyBuffer& buffer,
                        Terms& terms) {
  if (name == "bias") {
    DecodeMatrices(buffer, frame.Operand(0), terms.bias);
  } else if (name == "kept_keys") {
    DecodeMatrices(buffer, frame.Operand(0), terms.kept_keys);
  } else if (name == "slopes") {
    terms.slopes = FloatsIn(buffer);
    terms.counts_from_end = frame.Attribute<bool>("counts_from_end");
  } else if (name == "seeds") {
    const double rate = frame.Attribute<double>("dropout_rate");
    terms.seeds = static_cast<const Seeds*>(buffer.untyped_data());
    terms.least_kept = rate * 0x1p32, terms.kept_factor = 1 / (1 - rate);
  } else {
    return false;
  }
  return true;
}

// A forward's results are the output, and then those of these that it is asked for: the lse,
// the greatest logits, and the remainders. A float32 output has none.
template <typename AnyCall>
float* DecodeForwardResults(const Frame& frame, bool finds_max, AnyCall& call) {
  size_t index = 0;
  const auto next = [&] { return frame.Result(index++); };
  call.out = Bytes(next());
  if (frame.Attribute<bool>("with_residual")) call.lse = FloatsIn(next());
  float* const max_logits = finds_max ? FloatsIn(next()) : nullptr;
  if (!frame.Attribute<bool>("keeps_remainders")) return max_logits;
  if (TypeOf(frame.Result(0)) != Type::kF32)
    call.remainders.out = reinterpret_cast<signed char*>(Bytes(next()));
  call.remainders.factor = FloatsIn(next()), call.remainders.lse = FloatsIn(next());
  return max_logits;
}

// Takes the operand into `call`, if it is one that a backward has beside the lse.
template <typename AnyCall>
bool DecodeSaved(std::string_view name, const ffi::AnyBuffer& buffer, AnyCall& call) {
  if (name == "dresidual") {
    call.dlse = FloatsIn(buffer);
  } else if (name == "out_remainder") {
    call.remainders.out = reinterpret_cast<signed char*>(Bytes(buffer));
  } else if (name == "out_factor") {
    call.remainders.factor = FloatsIn(buffer);
  } else if (name == "residual_remainder") {
    call.remainders.lse = FloatsIn(buffer);
  } else {
    return false;
  }
  return true;
}

// One that every pass takes. Any other is an error.
template <typename AnyCall>
void DecodeCommonOperand(const Frame& frame, std::string_view name, const ffi::AnyBuffer& buffer,
                         AnyCall& call) {
  if (name == "ids") {
    call.ids = PerRow(buffer, call.rows);
  } else if (name == "scales") {
    call.terms.scales = PerRow(buffer, call.rows);
  } else if (!DecodeMask(frame, name, buffer, call.mask) &&
             !DecodeTerms(frame, name, buffer, call.terms)) {
    Require(DecodeExtents(name, buffer, call.rows, call.sequences), "an unknown operand");
  }
}

}  // namespace jax_fattn::hopper
