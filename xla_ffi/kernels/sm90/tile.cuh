// Vectors in shared memory, laid out as the TMA writes them and wgmma reads them.
#pragma once

#include "xla_ffi/kernels/sm90/wgmma.cuh"

namespace jax_fattn {

// Panels of kRows rows each, by their address.
template <int kRows, int kWidth>
class Tile {
 public:
  static constexpr int kPanels = (kWidth + kPanelWidth - 1) / kPanelWidth;
  static constexpr int kPanelBytes = kRows * kRowBytes, kBytes = kPanels * kPanelBytes;

  INLINE explicit Tile(uint32_t address) : address_(address) {}

  INLINE uint32_t RowAddress(int row, int panel = 0) const {
    return address_ + panel * kPanelBytes + row * kRowBytes;
  }

  // Gives the address of a row's `word`-th 16 bytes.
  INLINE uint32_t WordAddress(uint32_t row, uint32_t word) const {
    return RowAddress(row, word / 8) + (word ^ row) % 8 * 16;
  }

  INLINE SmemDescriptor From(int row, int panel = 0) const {
    return {RowAddress(row, panel), kPanelBytes};
  }

  // This lane's address for the `step`-th 16 x 16 fragment of the 16 rows from `row` on.
  INLINE uint32_t FragmentAddress(int row, int step) const {
    const uint32_t first = RowAddress(row + Lane() % 16) + (Lane() / 16 ^ Lane() % 8) * 16;
    return (first ^ step % 4 * 32) + step / 4 * kPanelBytes;
  }

 private:
  uint32_t address_;
};

// The memory of a tile for each stage of a pipeline.
template <int kStages, int kRows, int kWidth>
struct alignas(1024) Tiles {
  static constexpr int kStageBytes = Tile<kRows, kWidth>::kBytes;
  char bytes[kStages][kStageBytes];

  INLINE Tile<kRows, kWidth> operator[](int stage) const {
    return Tile<kRows, kWidth>(SharedAddress(bytes, stage));
  }
};

}  // namespace jax_fattn
