// Describes arrays of 16-bit elements to the TMA.
#pragma once

#include "xla_ffi/kernels/sm90/tensor_map.h"
#include "xla_ffi/launch/problem.h"
#include "xla_ffi/runtime/device.h"

namespace jax_fattn::hopper {

inline TensorMap MapOf(const void* data, int rank, const uint64_t* dims, const uint64_t* strides,
                       const uint32_t* box, bool is_swizzled) {
  TensorMap map;
  EncodeTensorMap(&map, data, rank, dims, strides, box, is_swizzled);
  return map;
}

// Maps [token, head, feature] for LoadSlice, which reads a panel of one head at a time.
// Features past the last read as zeros. The TMA clips only at the end of an axis. So the tokens get
// three: one that a load overruns by what it does not want, one that says where its tokens end, and
// one that cancels the first's length by wrapping around 2^64. Moving the base back instead would
// fault: the TMA touches the base for whatever it clips.
inline TensorMap ClippedMap(const char* data, uint64_t tokens, uint64_t heads, uint64_t size,
                            uint32_t tile) {
  constexpr int64_t kWrap = (uint64_t{1} << 63) / (kClippedTokens / 2);
  const uint64_t token_bytes = 2 * size * heads;
  const uint64_t dims[] = {size, heads, kClippedTokens, tokens + 1, kClippedTokens + 1};
  const uint64_t strides[] = {2 * size, token_bytes, token_bytes, kWrap - token_bytes};
  const uint32_t box[] = {kPanelWidth, 1, tile, 1, 1};
  return MapOf(data, 5, dims, strides, box, /*is_swizzled=*/true);
}

// These map a problem's query, dout, key and value, in tiles of so many queries and keys.
struct VectorMaps {
  const Problem& p;
  uint32_t queries, keys;

  TensorMap query() const { return OfQueries(p.query, p.head_size); }
  TensorMap dout() const { return OfQueries(p.dout, p.value_size); }
  TensorMap key() const { return OfKeys(p.key, p.head_size); }
  TensorMap value() const { return OfKeys(p.value, p.value_size); }

  TensorMap OfQueries(const char* data, int size) const {
    return ClippedMap(data, p.rows * p.q_len, p.heads(), size, queries);
  }
  TensorMap OfKeys(const char* data, int size) const {
    return ClippedMap(data, p.rows * p.kv_len, p.kv_heads, size, keys);
  }
};

// This map is for TmaLoadMatrix, which gets a panel for a strip's queries, or for the one line that
// they share.
inline TensorMap BiasMap(const Matrices<char>& bias) {
  if (!bias.data) return {};
  const uint64_t width = bias.width, lines = bias.lines;
  const uint64_t dims[] = {width / 2, lines, uint64_t(bias.count)},
                 strides[] = {width, width * lines};
  const uint32_t box[] = {kPanelWidth, lines > 1 ? kStripTokens : 1u, 1};
  return MapOf(bias.data, 3, dims, strides, box, /*is_swizzled=*/true);
}

// This map is for TmaLoadMatrix, which gets a strip's queries and so many keys. Absent bits get no
// map.
inline TensorMap BitsMap(const Matrices<uint16_t>& bits, uint32_t keys) {
  if (!bits.data) return {};
  const uint64_t width = bits.width, lines = bits.lines;
  const uint64_t dims[] = {width, lines, uint64_t(bits.count)},
                 strides[] = {2 * width, 2 * width * lines};
  const uint32_t box[] = {keys, kStripTokens / kQueriesPerWord, 1};
  return MapOf(bits.data, 3, dims, strides, box, /*is_swizzled=*/false);
}

}  // namespace jax_fattn::hopper
