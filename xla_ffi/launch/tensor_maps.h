// Describes arrays of 16-bit elements to the TMA.
#pragma once

#include "xla_ffi/kernels/attention/mask.h"
#include "xla_ffi/kernels/sm90/tensor_map.h"
#include "xla_ffi/runtime/driver.h"

namespace jax_fattn::hopper {

inline TensorMap MapOf(const void* data, int rank, const cuuint64_t* dims,
                       const cuuint64_t* strides, const cuuint32_t* box,
                       CUtensorMapSwizzle swizzle) {
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  TensorMap map;
  static_assert(sizeof(map) == sizeof(CUtensorMap) && alignof(TensorMap) >= 64);
  CALL_DRIVER(cuTensorMapEncodeTiled, reinterpret_cast<CUtensorMap*>(&map),
              CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<void*>(data), dims, strides, box,
              steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

// [row, token, head, feature], read a panel of one head at a time. Features past the last read as
// zeros.
struct Vectors {
  const char* data;
  int64_t rows, tokens, heads, size;

  // For Tile::LoadClipped. The TMA clips only at the end of an axis. So the tokens get three: one
  // that a load overruns by what it does not want, one that says where its tokens end, and one that
  // cancels the first's length by wrapping around 2^64. Moving the base back instead would fault:
  // the TMA touches the base for whatever it clips.
  TensorMap ClippedMap(int tile) const {
    constexpr int64_t kWrap = (uint64_t{1} << 63) / (kClippedTokens / 2);
    const uint64_t token_bytes = 2 * size * heads;
    const cuuint64_t dims[] = {uint64_t(size), uint64_t(heads), kClippedTokens,
                               uint64_t(rows * tokens + 1), kClippedTokens + 1};
    const cuuint64_t strides[] = {uint64_t(2 * size), token_bytes, token_bytes,
                                  kWrap - token_bytes};
    const cuuint32_t box[] = {kPanelWidth, 1, uint32_t(tile), 1, 1};
    return MapOf(data, 5, dims, strides, box, CU_TENSOR_MAP_SWIZZLE_128B);
  }
};

// For TmaLoadMatrix, which gets a panel for a strip's queries, or for the one line that they
// share.
inline TensorMap BiasMap(const Matrices<char>& bias) {
  if (!bias.data) return {};
  const uint64_t width = bias.width, lines = bias.lines;
  const cuuint64_t dims[] = {width / 2, lines, uint64_t(bias.count)},
                   strides[] = {width, width * lines};
  const cuuint32_t box[] = {kPanelWidth, lines > 1 ? kStripTokens : 1u, 1};
  return MapOf(bias.data, 3, dims, strides, box, CU_TENSOR_MAP_SWIZZLE_128B);
}

// For TmaLoadMatrix, which gets a strip's queries and so many keys. Absent bits get no map.
inline TensorMap BitsMap(const Matrices<uint16_t>& bits, uint32_t keys) {
  if (!bits.data) return {};
  const uint64_t width = bits.width, lines = bits.lines;
  const cuuint64_t dims[] = {width, lines, uint64_t(bits.count)},
                   strides[] = {2 * width, 2 * width * lines};
  const cuuint32_t box[] = {keys, kStripTokens / kQueriesPerWord, 1};
  return MapOf(bits.data, 3, dims, strides, box, CU_TENSOR_MAP_SWIZZLE_NONE);
}

}  // namespace jax_fattn::hopper
