// Describes arrays of 16-bit [row, token, head, feature] to the TMA, which reads a panel of one
// head at a time. Features past the last read as zeros.
#ifndef XLA_FFI_HOPPER_TENSOR_MAPS_H_
#define XLA_FFI_HOPPER_TENSOR_MAPS_H_

#include "xla_ffi/kernels/common/tensor_map.h"
#include "xla_ffi/runtime/driver.h"

namespace jax_fattn::hopper {

struct Vectors {
  char* data;
  int64_t rows, tokens, heads, size;

  int64_t token_bytes() const { return 2 * size * heads; }

  // For Tile::Load.
  TensorMap Map(int tile) const { return Encode(data, tile, tokens, rows, tokens * token_bytes()); }

  // For Tile::LoadClipped. The TMA clips only at the end of an axis. So the tokens get two: one as
  // long as a tile, which a load overruns by what it does not want, and one that shifts that axis.
  TensorMap ClippedMap(int tile) const {
    return Encode(data - tile * token_bytes(), tile, tile, rows * tokens + 1, token_bytes());
  }

 private:
  TensorMap Encode(char* base, int tile, int64_t inner, int64_t outer, int64_t outer_bytes) const {
    const cuuint64_t dims[] = {uint64_t(size), uint64_t(heads), uint64_t(inner), uint64_t(outer)};
    const cuuint64_t strides[] = {uint64_t(2 * size), uint64_t(token_bytes()),
                                  uint64_t(outer_bytes)};
    const cuuint32_t box[] = {kPanelWidth, 1, uint32_t(tile), 1}, steps[] = {1, 1, 1, 1};
    TensorMap map;
    static_assert(sizeof(map) == sizeof(CUtensorMap) && alignof(TensorMap) >= 64);
    CALL_DRIVER(cuTensorMapEncodeTiled, reinterpret_cast<CUtensorMap*>(&map),
                CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, base, dims, strides, box, steps,
                CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return map;
  }
};

}  // namespace jax_fattn::hopper

#endif  // XLA_FFI_HOPPER_TENSOR_MAPS_H_
