// Which of a lane's logits in a partial tile are visible.
#pragma once

#include "xla_ffi/kernels/attention/band.cuh"
#include "xla_ffi/kernels/sm90/forward/shared.cuh"

namespace jax_fattn::hopper::forward {

using Logits = float[kKeyTile / 2];
inline constexpr int kLaneKeys = kKeyTile / 4;

// A bit for each of the lane's columns, in each of its two rows.
class Visible {
 public:
#if HAS_MASK

  // `step` is the address of a partial one, `unit` that of its MaskedUnit, and `bits` of its bits.
  INLINE void Read(const Params& p, uint32_t flags, uint32_t step, uint32_t unit, uint32_t bits) {
    const Mask& mask = p.mask;
    bits_[0] = bits_[1] = ~0u;
    const bool asks = flags & kAsksMask, asks_keys = asks && (mask.ranges.data || mask.blocks.data);
    if (asks && mask.bits.data) {
      const int line = mask.bits.lines > 1 ? threadIdx.x / 32 % 4 : 0;
      ReadMaskBits<kKeyTile>(bits + line * sizeof(StepBits::words[0]), bits_);
      FinishLoads();  // Nothing else needs them until their stage has been freed.
    }
    if (!(flags & ~(kAsksMask | kIsLast)) && !asks_keys) return;

    const int offset = READ_FIELD(Step, offset, step);
    if (flags & (kCutsEdges | kComparesIds)) {
      const KeyBounds bounds = READ_FIELD(MaskedUnit, bounds, unit).OfTileAt(offset);
      KeepInside(bounds);
      if (flags & kComparesIds) {
        auto tokens = READ_FIELD(MaskedUnit, tokens, unit);
        tokens.first_key += offset;
        KeepEqualIds(p.ids.data, tokens, bounds.keys);
      }
    }
    if (flags >= kHidesStretch)
      HideStretches(flags / kHidesStretch, READ_FIELD(MaskedUnit, place.key, unit) + offset);
    if (asks_keys) KeepAllowed(mask, READ_FIELD(MaskedUnit, place, unit), offset);
  }
#else

  // `step` is the address of a partial one.
  INLINE void Read(const Params& p, uint32_t flags, uint32_t step) {
    const KeyBounds bounds = READ_FIELD(Step, bounds, step);
    bits_[0] = bits_[1] = ~0u;
    KeepInside(bounds);
    if (kHasIds && flags & kComparesIds)
      KeepEqualIds(p.ids.data, READ_FIELD(Step, tokens, step), bounds.keys);
  }
#endif

  INLINE void KeepShown(const Params& p, const Place& place) {
    place.KeepShown<kLaneKeys>(p.mask.mod, bits_);
  }

  INLINE void HideOthers(Logits& logits) const { HideOtherColumns(logits, bits_); }
  INLINE uint32_t Of(int second) const { return bits_[second]; }

 private:
  INLINE void KeepInside(const KeyBounds& bounds) {
#pragma unroll
    for (int second = 0; second < 2; ++second)
      bits_[second] &= VisibleColumns(bounds.edges.KeysOf(QueryOfLane(second)), bounds.keys);
  }

  INLINE void KeepEqualIds(const int32_t* ids, const Tokens& tokens, int keys) {
    int own[2];
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int query = QueryOfLane(second);
      own[second] = query < tokens.queries ? __ldg(ids + tokens.first_query + query) : -1;
    }
    uint32_t equal[2] = {};
    // The warp reads all the keys' ids at once. A lane's own would take more registers than the
    // products in flight leave, or else many waits.
    int of_keys[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      of_keys[i] = LoadIf(32 * i + Lane() < min(keys, kKeyTile),
                          ids + tokens.first_key + 32 * i + Lane(), -1);
#pragma unroll 1
    for (int first = 0; first < kLaneKeys; first += 8) {
      uint32_t eight[2] = {};
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int id = __shfl_sync(~0u, of_keys[0], ColumnOfLane(j));
        eight[0] |= uint32_t{id == own[0]} << j, eight[1] |= uint32_t{id == own[1]} << j;
      }
      equal[0] |= eight[0] << first, equal[1] |= eight[1] << first;
      of_keys[0] = of_keys[1], of_keys[1] = of_keys[2], of_keys[2] = of_keys[3];
    }
    bits_[0] &= own[0] < 0 ? 0 : equal[0], bits_[1] &= own[1] < 0 ? 0 : equal[1];
  }

  // A lane has sixteen columns in each stretch.
  INLINE void HideStretches(uint32_t stretches, uint32_t first_key) {
    const uint32_t low = (stretches & 1) * 0xffff + (stretches & 2) * 0x7fff8000;
    const uint32_t hidden =
        __funnelshift_r(low, stretches / 4 * 0xffff, first_key % kStripTokens / 4);
    bits_[0] &= ~hidden, bits_[1] &= ~hidden;
  }

  INLINE void KeepAllowed(const Mask& mask, MaskPlace at, int offset) {
    at.query += QueryOfLane(0), at.key += offset;
#pragma unroll
    for (int second = 0; second < 2; ++second, at.query += 8)
      bits_[second] &= AllowedKeys<kKeyTile>(mask, at, [](int n) { return ColumnsBefore<128>(n); });
  }

  uint32_t bits_[2];
};

}  // namespace jax_fattn::hopper::forward
