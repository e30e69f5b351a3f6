// The mask's bits and the bias of a lane's two vectors, which it reads from global memory. The bias
// and the list's entries come a tile ahead, since memory is busy with the cache.
#pragma once

#include "xla_ffi/kernels/decoding/visibility.cuh"

namespace jax_fattn::decoding {

class Pairs {
  static constexpr int kOctets = kKeyTile / kOctet;  // A lane has two columns in each.

 public:
  INLINE Pairs(const Params& p, const Item& item, int unit) : p_(p), item_(item) {
    if (!kIsMasked && !kHasBias) return;
    const int kv_head = ReadAsWarp(item.row) * p.kv_heads + ReadAsWarp(item.kv_head);
#pragma unroll
    for (int second = 0; second < kLaneVectors; ++second) {
      const int vector = ReadAsWarp(item.first_vector) + VectorOfLane(unit, second);
      exists_[second] = VectorOfLane(unit, second) < ReadAsWarp(item.vectors);
      const int head = kv_head * p.group + p.by_group.Remainder(vector);
      const int token = p.by_group.Quotient(vector);
      if (kHasBias) bias_lines_[second] = p.score.bias.Line(p.score.bias.IndexOf(head), token);
      if (kIsMasked) {
        bit_lines_[second] = p.bits.Line(p.bits.IndexOf(head), token / kQueriesPerWord);
        shifts_[second] = token % kQueriesPerWord;
      }
    }
    next_entry_ = EntryOf(0);
    MoveTo(0);
  }

  INLINE void MoveTo(int tile) {
    if (!kIsMasked && !kHasBias) return;
    entry_ = next_entry_, next_entry_ = EntryOf(tile + 1);
#pragma unroll
    for (int octet = 0; octet < kOctets * kHasBias; ++octet) {
      const uint32_t entry = __shfl_sync(~0u, entry_, octet);
      const int key = FirstKeyOf(entry) + ColumnOfLane(0);
#pragma unroll
      for (int second = 0; second < kLaneVectors; ++second) {
        LoadIf(exists_[second] && entry, bias_lines_[second] + key * kBytesOf<Bias>,
               bias_[second][octet]);
      }
    }
  }

  // The key of the lane's j-th column, under a mask.
  INLINE int KeyOf(int j) const {
    return FirstKeyOf(__shfl_sync(~0u, entry_, j / 2)) + ColumnOfLane(j % 2);
  }

  INLINE float BiasOf(int second, int j) const {
    if (!kHasBias || second >= kLaneVectors) return 0;
    if constexpr (kIsWide<Bias>) {
      return __uint_as_float(bias_[second][j / 2][j % 2]);
    } else {
      const float2 pair = Unpack<Bias>(bias_[second][j / 2][0]);
      return j % 2 ? pair.y : pair.x;
    }
  }

  // Under a mask, this gives a bit for each of the lane's columns that it shows.
  INLINE void ReadMask(uint32_t (&bits)[2]) const {
    bits[0] = bits[1] = 0;
    if (p_.is_key_mask) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet)
        bits[0] |= (__shfl_sync(~0u, entry_, octet) >> ColumnOfLane(0) & 3) << 2 * octet;
      bits[1] = bits[0];
      return;
    }
#pragma unroll
    for (int second = 0; second < kLaneVectors; ++second) {
      uint32_t words[kOctets][1];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const uint32_t entry = __shfl_sync(~0u, entry_, octet);
        LoadIf(exists_[second] && entry, bit_lines_[second] + FirstKeyOf(entry) + ColumnOfLane(0),
               words[octet]);
      }
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const uint32_t pair = words[octet][0] >> shifts_[second] & 0x10001;
        bits[second] |= (pair | pair >> 15) % 4 << 2 * octet;
      }
    }
  }

  // Finds the vectors for which the bias masks not all of these columns.
  INLINE void FindShown(const uint32_t (&visible)[2], ShownQueries& shown) const {
    const uint32_t own[] = {exists_[0] ? visible[0] : 0, exists_[1] ? visible[1] : 0};
    if (!shown.MayGrow(own)) return;
    shown.Look(own, [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kKeyTile / 2; ++i) visit(i, BiasOf(i / 2 % 2, i / 4 * 2 + i % 2));
    });
  }

 private:
  // A lane has that of one octet of the tile, or zero past the item's end.
  INLINE uint32_t EntryOf(int tile) const {
    const int octet = tile * kOctets + Lane() % kOctets;
    const bool exists = octet * kOctet < ReadAsWarp(item_.keys);
#if ASKS_MASK
    return LoadIf(exists, ReadAsWarp(item_.list) + octet, 0);
#else
    const uint32_t number = ReadAsWarp(item_.first_key) / kOctet + octet;
    return exists ? number << kOctet | 0xff : 0;
#endif
  }

  const Params& p_;
  const Item& item_;
  bool exists_[2] = {};
  const char* bias_lines_[2];
  const uint16_t* bit_lines_[2];
  int shifts_[2];
  uint32_t entry_ = 0, next_entry_ = 0;
  uint32_t bias_[kLaneVectors][kOctets][kIsWide<Bias> ? 2 : 1];
};

}  // namespace jax_fattn::decoding
