// Reads what XLA hands to a handler. What the lowering would not have made throws
// std::invalid_argument.
#pragma once

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "xla/ffi/api/ffi.h"
#include "xla_ffi/kernels/attention/sequences.h"
#include "xla_ffi/kernels/common/type.h"

namespace jax_fattn {

namespace ffi = xla::ffi;

enum class Target {
  kForward,
  kForwardV2,
  kBackward,
  kPaged,
  kHopperForward,
  kHopperBackward,
  kHopperDecode,
  kHopperDBias,
  kHopperLists,
  kPortable,
  kPortableDecode,
  kHopperTangents,
  kPortableTangents,
  kMaskCells
};

inline void Require(bool condition, std::string_view what) {
  if (!condition) throw std::invalid_argument("malformed call: " + std::string(what));
}

template <typename T>
T Unwrap(ffi::ErrorOr<T> result) {
  if (result.has_error()) Require(false, result.error().message());
  return std::move(result).value();
}

inline Type TypeOf(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F16:
      return Type::kF16;
    case ffi::BF16:
      return Type::kBF16;
    case ffi::F32:
      return Type::kF32;
    case ffi::F8E4M3FN:
      return Type::kE4M3;
    case ffi::F8E5M2:
      return Type::kE5M2;
    default:
      throw std::invalid_argument("malformed call: unsupported element type");
  }
}

inline char* Bytes(const ffi::AnyBuffer& buffer) {
  return static_cast<char*>(buffer.untyped_data());
}

// The size of an axis counted from the end: 1 is the last.
inline int64_t FromEnd(const ffi::AnyBuffer& buffer, size_t axis) {
  const auto dims = buffer.dimensions();
  Require(dims.size() >= axis, "an operand has too few dimensions");
  return dims[dims.size() - axis];
}

inline RowValues PerRow(const ffi::AnyBuffer& buffer, int64_t rows) {
  Require(ffi::ByteWidth(buffer.element_type()) == 4, "row values must be four bytes wide");
  return {static_cast<const int32_t*>(buffer.untyped_data()),
          static_cast<int64_t>(buffer.element_count()) / rows};
}

struct Frame {
  std::vector<XLA_FFI_Buffer> operands, results;
  ffi::Dictionary attributes;
  std::optional<XLA_FFI_Buffer> workspace = {};  // A recordable target's first result.

  static Frame Of(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attributes,
                  bool is_recordable) {
    const auto copy = [](const ffi::AnyBuffer& buffer) {
      const auto dims = buffer.dimensions();
      return XLA_FFI_Buffer{sizeof(XLA_FFI_Buffer),
                            nullptr,
                            static_cast<XLA_FFI_DataType>(buffer.element_type()),
                            buffer.untyped_data(),
                            static_cast<int64_t>(dims.size()),
                            const_cast<int64_t*>(dims.begin())};
    };
    Frame frame{{}, {}, attributes};
    frame.operands.reserve(args.size()), frame.results.reserve(rets.size());
    for (size_t i = 0; i < args.size(); ++i)
      frame.operands.push_back(copy(Unwrap(args.get<ffi::AnyBuffer>(i))));
    if (is_recordable) frame.workspace = copy(*Unwrap(rets.get<ffi::AnyBuffer>(0)));
    for (size_t i = is_recordable; i < rets.size(); ++i)
      frame.results.push_back(copy(*Unwrap(rets.get<ffi::AnyBuffer>(i))));
    return frame;
  }

  // This is for stages that have no addresses. Decoding takes a null one for an operand that is
  // absent.
  Frame WithAnyAddresses() const {
    static char anywhere;
    Frame frame = *this;
    for (auto* buffers : {&frame.operands, &frame.results})
      for (XLA_FFI_Buffer& buffer : *buffers) buffer.data = &anywhere;
    return frame;
  }

  ffi::AnyBuffer Operand(size_t index) const {
    Require(index < operands.size(), "an operand is missing");
    return ffi::AnyBuffer(&operands[index]);
  }

  ffi::AnyBuffer Result(size_t index) const {
    Require(index < results.size(), "a result is missing");
    return ffi::AnyBuffer(&results[index]);
  }

  template <typename T>
  T Attribute(std::string_view name) const {
    return Unwrap(attributes.get<T>(name));
  }

  template <typename T>
  T AttributeOr(std::string_view name, T absent) const {
    return attributes.contains(name) ? Attribute<T>(name) : absent;
  }

  // Calls `visit(name)` for each of the names that an attribute lists, with commas between them.
  template <typename Visit>
  void ForNames(std::string_view attribute, const Visit& visit) const {
    for (auto names = Attribute<std::string_view>(attribute); !names.empty();) {
      const std::string_view name = names.substr(0, names.find(','));
      names.remove_prefix(std::min(names.size(), name.size() + 1));
      visit(name);
    }
  }

  // Calls `visit(name, buffer)` for each operand from `first` on.
  template <typename Visit>
  void ForNamedOperands(size_t first, const Visit& visit) const {
    ForNames("operands", [&](std::string_view name) { visit(name, Operand(first++)); });
  }
};

// Takes the operand into `sequences`, if it is one of those that describe them.
inline bool DecodeExtents(std::string_view name, const ffi::AnyBuffer& buffer, int64_t rows,
                          Sequences& sequences) {
  if (name == "q_lengths") {
    sequences.lengths[kQuerySide] = PerRow(buffer, rows);
  } else if (name == "kv_lengths") {
    sequences.lengths[kKeySide] = PerRow(buffer, rows);
  } else if (name == "window") {
    sequences.window = PerRow(buffer, rows);
  } else if (name == "spans") {
    sequences.spans = PerRow(buffer, rows);
    sequences.per_row = FromEnd(buffer, 2);
  } else {
    return false;
  }
  return true;
}

// `open` is how the target writes a side that hides nothing.
inline void DecodeBand(const Frame& frame, int64_t open, Sequences& sequences) {
  const auto side = [&](std::string_view name) {
    const int64_t given = frame.Attribute<int64_t>(name);
    return given == open ? kOpen : Clamp(given, -kOpen, kOpen);
  };
  sequences.left = side("left"), sequences.right = side("right");
  sequences.bottom_right = frame.Attribute<bool>("bottom_right");
}

}  // namespace jax_fattn
