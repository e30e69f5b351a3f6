// Decodes the operands that make up a mask for the Hopper engine.
#pragma once

#include "xla_ffi/handlers/frame.h"
#include "xla_ffi/kernels/attention/mask.h"

namespace jax_fattn::hopper {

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

// Takes the operand into `mask`, if it is one of those that describe it.
inline bool DecodeMask(const Frame& frame, std::string_view name, const ffi::AnyBuffer& buffer,
                       Mask& mask) {
  const ffi::AnyBuffer query = frame.Operand(0);
  if (name == "cells") {
    DecodeMatrices(buffer, query, mask.cells);
    mask.cell_shift = frame.Attribute<int64_t>("cell_shift");
    mask.differs_within_group = FromEnd(buffer, 3) > 1;
  } else if (name == "bits") {
    DecodeMatrices(buffer, query, mask.bits);
  } else if (name == "ranges") {
    DecodeMatrices(buffer, query, mask.ranges);
  } else if (name == "blocks") {
    DecodeMatrices(buffer, query, mask.blocks);
    mask.block_rows = frame.Attribute<int64_t>("block_rows");
    mask.block_columns = frame.Attribute<int64_t>("block_columns");
  } else {
    return false;
  }
  return true;
}

inline bool HasMask(const Frame& frame) { return frame.attributes.contains("cell_shift"); }

}  // namespace jax_fattn::hopper
