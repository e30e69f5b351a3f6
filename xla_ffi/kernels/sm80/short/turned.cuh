// P or dS in shared memory. Warps write the rows of their queries, and read the columns of their
// keys.
#pragma once

#include "xla_ffi/kernels/sm80/narrowing.cuh"
#include "xla_ffi/kernels/sm80/short/seats.cuh"

namespace jax_fattn::portable {

class Turned {
  static constexpr int kBytes = kContents.turned_bytes(), kPitch = PitchOf(kTile, kBytes);

 public:
  INLINE explicit Turned(uint32_t address) : address_(address) {}

  INLINE uint32_t End() const { return address_ + kTile * kPitch; }

  INLINE void Write(int chunk, const Logits& x) const {
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const uint32_t first = At(SeatOfLane(second), chunk * kChunkTokens + FirstColumnOfLane());
      uint32_t words[kBytes / 2][4];
#pragma unroll
      for (int i = 0; i < 2 * kBytes; ++i) {
        words[i / 4][i % 4] = kBytes == 4 ? __float_as_uint(x[ElementOf(second, i)])
                                          : Pack<Element>(x[ElementOf(second, 2 * i)],
                                                          x[ElementOf(second, 2 * i + 1)]);
      }
#pragma unroll
      for (int i = 0; i < kBytes / 2; ++i) StoreWord(first + 16 * i, words[i]);
    }
  }

  // Gives a chunk of queries for the warp's keys. `fit` may change them before they are narrowed.
  template <typename Fit>
  INLINE void Read(int chunk, NarrowP& P, const Fit& fit) const {
    if constexpr (kBytes == 2) {
#pragma unroll
      for (int step = 0; step < kChunkTokens / 16; ++step) {
        LdmatrixTrans(At(chunk * kChunkTokens + 16 * step + Lane() / 16 * 8 + Lane() % 8,
                         Warp() * kSlabTokens + (Lane() & 8)),
                      P[step]);
      }
    } else {
      Logits x;
#pragma unroll
      for (int i = 0; i < 2 * kLaneColumns; ++i) {
        const int query = chunk * kChunkTokens + ColumnOfLane(i / 4 * 2 + i % 2);
        x[i] = __int_as_float(LoadInteger(At(query, SeatOfLane(i / 2 % 2))));
      }
      fit(x), Narrow(x, P);
    }
  }

 private:
  INLINE uint32_t At(int query, int key) const { return address_ + query * kPitch + key * kBytes; }

  const uint32_t address_;
};

}  // namespace jax_fattn::portable
