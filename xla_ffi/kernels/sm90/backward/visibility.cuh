// Which of a lane's 32 transposed logits are visible, as a bit for each.
//
// A lane has two keys, eight apart, and sixteen queries: two adjacent ones of every eight. Bit j
// stands for its j-th query and its first key, and bit 16 + j for the second key.
#pragma once

#include "xla_ffi/kernels/attention/band.cuh"
#include "xla_ffi/kernels/sm90/backward/shared.cuh"

namespace jax_fattn::hopper::backward {

using Logits = float[kQueryTile / 2];
using Fragments = uint32_t[kQueryTile / 16][4];  // These are logits narrowed for a product.

// The word that holds an even element and the next.
INLINE uint32_t& WordOf(Fragments& x, int element) { return x[element / 8][element / 2 % 4]; }

INLINE int FirstKeyOfWarp() { return threadIdx.x / 32 % (kKeyTile / 16) * 16; }
INLINE int KeyOfLane(int second) { return FirstKeyOfWarp() + RowInWarp(second); }

using Place = LanePlace<WgmmaLayout<kKeySide>>;

// It is that of the current step. The rows are counted over all launches of a call.
INLINE Place PlaceOfLane(const Params& p, const Shared& shared, const PipelineStates& states) {
  const ItemHeader& item = shared.items[kStages.keys > 1 ? states.keys.stage() : 0];
  const int row = ReadAsWarp(item.row);
  return {p.first_row + row, ReadAsWarp(states.step().head),
          ReadAsWarp(states.step().first_query) - row * p.q_len + ColumnOfLane(0),
          ReadAsWarp(item.first_key) + KeyOfLane(0)};
}

INLINE uint32_t InsideBounds(const TileBounds& bounds) {
  uint32_t visible = 0;
#pragma unroll
  for (int second = 0; second < 2; ++second) {
    const int key = KeyOfLane(second);
    const int queries = key < bounds.keys ? bounds.queries : 0;
    visible |= VisibleColumns<kQueryTile>(bounds.edges.QueriesOf(key), queries) << 16 * second;
  }
  return visible;
}

// The ids start at the tiles' first tokens.
INLINE uint32_t WithEqualIds(const TileBounds& bounds, const int32_t* key_ids,
                             const int32_t* query_ids) {
  const int first = __ldg(key_ids + min(KeyOfLane(0), bounds.keys - 1)),
            second = __ldg(key_ids + min(KeyOfLane(1), bounds.keys - 1));
  uint32_t visible = 0;
#pragma unroll
  for (int j = 0; j < 16; ++j) {
    const int id = ColumnOfLane(j) < bounds.queries ? __ldg(query_ids + ColumnOfLane(j)) : 0;
    if (id == first) visible |= 1u << j;
    if (id == second) visible |= 1u << 16 << j;
  }
  return visible;
}

// `address` is that of a step's bits. Each quarter of the fragment has eight keys, and its rows
// take turns between two lines. So a lane gets 32 queries of one key in each word.
INLINE uint32_t WithSetBits(uint32_t address, bool has_lines) {
  const int line = has_lines ? Lane() / 16 * 2 + Lane() % 2 : 0,
            key = FirstKeyOfWarp() + Lane() / 8 % 2 * 8;
  uint32_t words[4];
  LdmatrixTrans(address + line * sizeof(MaskedStep::bits[0]) + 2 * key, words);
  // The product gathers two bits of each byte in the highest one.
#pragma unroll
  for (uint32_t& word : words) word = (word >> ColumnOfLane(0) & 0x03030303) * 0x01041040;
  return __byte_perm(__byte_perm(words[0], words[2], 0x73), __byte_perm(words[1], words[3], 0x73),
                     0x5410);
}

// Each lane asks about two queries and all the warp's keys, and interleaves their bits.
INLINE uint32_t WithAllowedKeys(const Mask& mask, MaskPlace at) {
  at.query += 2 * Lane(), at.key += FirstKeyOfWarp();
  uint32_t own = 0, visible = 0;
#pragma unroll 1
  for (int odd = 0; odd < 2; ++odd, ++at.query) {
    const auto before = [](int keys) { return BitsBelow(2 * min(max(keys, 0), 16)); };
    own |= AllowedKeys<16>(mask, at, before) & 0x55555555 << odd;
  }
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const uint32_t pair = __shfl_sync(~0u, own, 4 * j + Lane() % 4);
    visible |= (pair >> 2 * RowInWarp(0) & 0x00030003) << 2 * j;
  }
  return visible;
}

class Visible {
 public:
  // It judges the current step.
  INLINE Visible(const Params& p, const Shared& shared, const PipelineStates& states, int coverage)
      : is_partial_(coverage != kAll),
        bits_(is_partial_ ? Read(p, shared, states, coverage) : ~0u) {}

  INLINE void HideOthers(Logits& logits, float hidden) const {
    if (!is_partial_) return;
#pragma unroll
    for (int second = 0; second < 2; ++second) {
#pragma unroll
      for (int j = 0; j < 16; ++j) {
        if (!Has(second, j)) logits[ElementOf(second, j)] = hidden;
      }
    }
  }

  INLINE void ZeroOthers(Fragments& a, Fragments& b) const {
    if (!is_partial_) return;
#pragma unroll
    for (int second = 0; second < 2; ++second) {
#pragma unroll
      for (int j = 0; j < 16; j += 2) {
        const uint32_t kept = (Has(second, j) ? 0xffff : 0) | (Has(second, j + 1) ? 0xffff0000 : 0);
        WordOf(a, ElementOf(second, j)) &= kept, WordOf(b, ElementOf(second, j)) &= kept;
      }
    }
  }

 private:
  INLINE bool Has(int second, int j) const { return bits_ >> (16 * second + j) & 1; }

  INLINE static uint32_t Read(const Params& p, const Shared& shared, const PipelineStates& states,
                              int coverage) {
    const Step& step = states.step();
    uint32_t visible =
        kHasMask && coverage == kOnlyByMask ? ~0u : InsideBounds(ReadAsWarp(step.bounds));
    if (coverage == kPartial) return visible;
    if constexpr (kHasMask) {
      const Mask& mask = p.mask;
      const uint32_t address = SharedAddress(shared.masked_steps, states.queries.stage());
      if (mask.bits.data) visible &= WithSetBits(address, mask.bits.lines > 1);
      if (mask.ranges.data || mask.blocks.data) {
        const auto place = READ_FIELD(MaskedStep, place, address);
        visible &= WithAllowedKeys(mask, place);
      }
      if constexpr (kHasMaskMod) {
        uint32_t columns[] = {0xffff, 0xffff};
        PlaceOfLane(p, shared, states).KeepShown<kQueryTile / 4>(mask.mod, columns);
        visible &= columns[0] | columns[1] << 16;
      }
      if (!p.ids.data) return visible;
    }
    const ItemHeader& item = shared.items[states.keys.stage()];
    const int row = ReadAsWarp(item.row),
              first_query = ReadAsWarp(step.first_query) - row * p.q_len;
    const int32_t* ids = p.ids.data + row * p.ids.stride;
    return visible & WithEqualIds(ReadAsWarp(step.bounds), ids + ReadAsWarp(item.first_key),
                                  ids + p.kv_len + first_query);
  }

  const bool is_partial_;
  const uint32_t bits_;
};

}  // namespace jax_fattn::hopper::backward
