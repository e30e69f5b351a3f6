// Which of an item's keys a lane's two vectors see.
#pragma once

#include "xla_ffi/kernels/attention/band.cuh"
#include "xla_ffi/kernels/decoding/item.cuh"

namespace jax_fattn::decoding {

class Visibility {
 public:
  INLINE Visibility(const Params& p, const Item& item, int unit) : p_(p), item_(item) {
    const int first = ReadAsWarp(item.first_vector), last = ReadAsWarp(item.vectors) - 1;
#pragma unroll
    for (int second = 0; second < 2; ++second)
      tokens_[second] = p.by_group.Quotient(first + min(VectorOfLane(unit, second), last));
    const Edges edges = ReadAsWarp(item.edges);
    const int end = min(ReadAsWarp(item.keys), p.drafts ? ReadAsWarp(item.first_new) : kFar);
    full_ = {edges.KeysOf(__shfl_sync(~0u, tokens_[1], 31)).begin,
             min(edges.KeysOf(Uniform(tokens_[0])).end, end)};
  }

  // Whether the tile is partial for some vector of the warp.
  INLINE bool Cuts(int first_key) const {
    return first_key < full_.begin || first_key + kKeyTile > full_.end;
  }

  // A bit for each of the lane's columns in the tile.
  INLINE void Read(int first_key, uint32_t (&bits)[2]) const {
    const Edges edges = ReadAsWarp(item_.edges).From(0, first_key);
    const int keys = ReadAsWarp(item_.keys) - first_key;
#pragma unroll
    for (int second = 0; second < 2; ++second)
      bits[second] = VisibleColumns(edges.KeysOf(tokens_[second]), keys);
    if (p_.drafts) KeepDrafts(first_key - ReadAsWarp(item_.first_new), bits);
  }

 private:
  INLINE void KeepDrafts(int first_draft, uint32_t (&bits)[2]) const {
    const uint8_t* mask = p_.drafts + ReadAsWarp(item_.sequence) * p_.drafts_stride;
    const uint32_t drafts = ColumnsBefore<128>(p_.draft_tokens - first_draft) &
                            ~ColumnsBefore<128>(-first_draft) & (bits[0] | bits[1]);
    const int begin = __reduce_min_sync(~0u, drafts ? __ffs(drafts) - 1 : 32);
    const int end = __reduce_max_sync(~0u, 32 - __clz(drafts));
#pragma unroll 2
    for (int j = begin; j < end; ++j) {
#pragma unroll
      for (int second = 0; second < 2; ++second) {
        const bool asks = drafts >> j & 1 && tokens_[second] < p_.draft_tokens;
        const int64_t index =
            int64_t{tokens_[second]} * p_.draft_tokens + first_draft + ColumnOfLane(j);
        if (asks && !__ldg(mask + index)) bits[second] &= ~(1u << j);
      }
    }
  }

  const Params& p_;
  const Item& item_;
  int tokens_[2];
  Range full_;
};

}  // namespace jax_fattn::decoding
