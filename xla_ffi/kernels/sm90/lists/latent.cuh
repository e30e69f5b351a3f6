// The items of both kernels for a latent. Each is 64 heads of one token.
#pragma once

#include "xla_ffi/kernels/sm90/lists/gather.cuh"

namespace jax_fattn::hopper::lists {

static_assert(kValueSize == kLatentValueSize);
inline constexpr int kValuePanels = kValueSize / kPanelWidth;
inline constexpr bool kHasTail = kHeadSize > kValueSize;  // One more panel is not of the value.
using LatentTile = Tile<kRows, kHeadSize>;

INLINE int ItemCount(const Params& p) { return p.pairs * p.tokens.value * p.units.value; }

// Neighbouring blocks take the units of one token, and so read the same keys at the same time.
struct Item {
  INLINE Item(const Params& p, int number) : unit(p.units.Remainder(number)) {
    const int list = p.units.Quotient(number);
    pair = p.first_pair + p.tokens.Quotient(list), token = p.first_token + p.tokens.Remainder(list);
  }

  INLINE int Tiles(const Params& p) const {
    return Uniform(max(CeilDiv(__ldg(p.lists.ends + p.ListOf(pair, token)), kRows), 1));
  }
  INLINE const int32_t* List(const Params& p) const {
    return p.lists.indices + p.ListOf(pair, token) * p.count;
  }
  INLINE const char* Keys(const Params& p) const {
    return p.key + p.FirstKeyOf(pair) * (2 * kHeadSize);
  }
  INLINE int Heads(const Params& p) const { return p.group - kRows * unit; }  // It may exceed 64.
  INLINE int64_t Vector(const Params& p, int row = 0) const {
    return p.VectorOf(pair, token) + kRows * unit + row;
  }
  INLINE int64_t Scalar(const Params& p, int row) const {
    return p.ScalarOf(pair, token) + int64_t{kRows * unit + row} * p.q_len;
  }

  int unit, pair, token;
};

// Eight threads of a warpgroup copy four neighbouring rows.
INLINE int FirstGatheredRow() { return threadIdx.x % 128 / 8 * 4; }

INLINE const char* KeyAt(const Params& p, const char* keys, int index) {
  return keys + uint64_t{p.kv_heads.value * (2 * kHeadSize)} * uint32_t(max(index, 0));
}

// A warp loads a tile's entries early, and votes on them when it needs them.
class Entries {
 public:
  INLINE explicit Entries(const int32_t* list) {
    own_[0] = LoadIf(true, list + Lane(), 0), own_[1] = LoadIf(true, list + 32 + Lane(), 0);
  }

  template <int kCount>
  INLINE void HideAbsent(float (&result)[kCount], float hidden) const {
    const uint32_t keys[] = {__ballot_sync(~0u, own_[0] >= 0), __ballot_sync(~0u, own_[1] >= 0)};
    if ((keys[0] & keys[1]) == ~0u) return;
    const uint32_t columns = ColumnsOf<2>(keys);
    HideOtherColumns(result, {columns, columns}, hidden);
  }

 private:
  int own_[2];
};

}  // namespace jax_fattn::hopper::lists
