// Multiplies the gradient of the logits by the keys, and adds that to dquery. As a warpgroup of its
// own it keeps the other two from waiting for each other, and the tensor cores busy.
#pragma once

#include "xla_ffi/kernels/sm90/backward/bias_gradient.cuh"
#include "xla_ffi/kernels/sm90/backward/own_sum.cuh"
#include "xla_ffi/kernels/sm90/backward/query_sum.cuh"
#include "xla_ffi/kernels/sm90/backward/shared.cuh"

namespace jax_fattn::hopper::backward {

template <int kSlice>
class QueryGradients {
  // The features are made in pieces, as wide as the registers allow.
  static constexpr bool kIsWhole =
      kDivision == kQueriesApart && kHeadSize < 128 && kHeadSize / 2 + 32 <= kQueryRegisters;
  static constexpr int kPieceWidth = kIsWhole ? kHeadSize : kPanelWidth;
  static constexpr int kPieces = CeilDiv(kHeadSize, kPieceWidth);

  static constexpr int kRegistersOfTwoPieces = 104;

  template <int kIndex>
  struct Piece {
    static constexpr bool kIsLast = kIndex == kPieces - 1;
    static constexpr int kWidth = kIsLast ? kHeadSize - kIndex * kPieceWidth : kPieceWidth;
    float sums[kWidth / 2];
  };

  // Where a lane's first row goes.
  struct Target {
    QuerySum sum;
    int queries_left;
  };

 public:
  // Two warpgroups that share the work take the pieces by turns.
  INLINE QueryGradients(const Params& p, Shared& shared, int sharer = 0)
      : p_(p), shared_(shared), sharer_(sharer), states_(shared) {}

  INLINE void Run() {
    while (true) {
      states_.keys.WaitUntilFull();
      int steps = ReadAsWarp(shared_.items[states_.keys.stage()].steps);
      if (steps < 0) return;
      if (steps == 0) states_.keys.Release();
      for (; steps > 0; --steps) RunStep(/*frees_keys=*/steps == 1);
    }
  }

  INLINE void RunStep(bool frees_keys) {
    states_.dS.WaitUntilFull();
    const Step& step = states_.step();
    // Some query of every step sees one half or the other.
    [[maybe_unused]] const int halves =
        (ReadAsWarp(step.coverage[0]) != kNothing) + 2 * (ReadAsWarp(step.coverage[1]) != kNothing);
#if STORES_DBIAS
    if (kSlice == 0)
      StoreDBias(p_, shared_, states_, kDivision == kKeysOnly ? halves & 1 << sharer_ : halves);
#endif
#if LEAVES_DQUERY
    Release(frees_keys);
#elif OWNS_ROWS
    RunOwnPieces<0>(halves, OwnSum(p_, shared_, step), frees_keys);
#else
    const int query = threadIdx.x / 32 % 4 * 16 + RowInWarp(0);
    const int token = ReadAsWarp(step.first_query) + query, head = ReadAsWarp(step.head);
    const Target target{QuerySum(p_, token, head, Lane() % 4),
                        ReadAsWarp(step.bounds.queries) - query};
    if constexpr (kDivision == kAllApart && kQueryRegisters >= kRegistersOfTwoPieces) {
      Piece<0> first;
      StartProduct<kKeyTile>(first, 0);
      RunOverlapped(first, target, frees_keys);
    } else {
      RunPieces<0>(kDivision == kAllApart ? 3 : halves, target, frees_keys);
    }
#endif
    ++states_.steps;
    if constexpr (kIsOrdered) {
      states_.added.full().ArriveAsWarp();
      states_.tickets.Advance(), states_.added.Advance();
    }
  }

 private:
  template <int kIndex>
  INLINE void RunPieces(int halves, const Target& target, bool frees_keys) {
    Piece<kIndex> piece;
    if (kDivision != kKeysOnly || (kIndex + states_.steps + sharer_) % 2 == 0) {
      if (halves == 3) {
        StartProduct<kKeyTile>(piece, 0), WgmmaWait<0>(piece.sums);
      } else {
        StartProduct<kHalfTile>(piece, halves == 1 ? 0 : kHalfTile), WgmmaWait<0>(piece.sums);
      }
      if (piece.kIsLast) Release(frees_keys);
      Add(piece, target);
    } else if (piece.kIsLast) {
      Release(frees_keys);
      if (kIsOrdered)
        states_.tickets.WaitUntilFull();  // Else it could count for two steps in one stage.
    }
    if constexpr (kIndex + 1 < kPieces) RunPieces<kIndex + 1>(halves, target, frees_keys);
  }

  // A step that sees nothing still writes the zeros of its queries.
  template <int kIndex, typename Sum>
  INLINE void RunOwnPieces(int halves, const Sum& sum, bool frees_keys) {
    Piece<kIndex> piece;
    sum.Begin(piece.sums, kIndex * kPieceWidth);
    if (halves == 3) {
      StartProduct<kKeyTile>(piece, 0), WgmmaWait<0>(piece.sums);
    } else if (halves) {
      StartProduct<kHalfTile>(piece, halves == 1 ? 0 : kHalfTile), WgmmaWait<0>(piece.sums);
    }
    if (piece.kIsLast) Release(frees_keys);
    sum.End(piece.sums, kIndex * kPieceWidth);
    if constexpr (kIndex + 1 < kPieces) RunOwnPieces<kIndex + 1>(halves, sum, frees_keys);
  }

  // With 64 keys the additions take longer than the products, so each piece's hide the next
  // product.
  template <int kIndex>
  INLINE void RunOverlapped(Piece<kIndex>& piece, const Target& target, bool frees_keys) {
    WgmmaWait<0>(piece.sums);
    if constexpr (kIndex + 1 < kPieces) {
      Piece<kIndex + 1> next;
      StartProduct<kKeyTile>(next, 0);
      Add(piece, target);
      RunOverlapped(next, target, frees_keys);
    } else {
      Release(frees_keys);
      Add(piece, target);
    }
  }

  INLINE void Release(bool frees_keys) {
    states_.dS.Release();
    if (frees_keys) states_.keys.Release();
  }

  template <int kKeys, int kIndex>
  INLINE void StartProduct(Piece<kIndex>& piece, int first_key) const {
    const SmemDescriptor dS = shared_.dS[states_.dS.stage()].From(first_key);
    const SmemDescriptor keys =
        shared_.key[kStages.keys > 1 ? states_.keys.stage() : 0].From(first_key, kIndex);
    WgmmaFence();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i)
      Wgmma<Element, kByRows>(piece.sums, dS.Rows(i), keys.Rows(i), /*adds=*/kOwnsRows || i > 0);
    WgmmaCommit();
  }

  // Adding from registers beats a bulk reduction, which would pass through shared memory twice.
  template <int kIndex>
  INLINE void Add(const Piece<kIndex>& piece, const Target& target) const {
    constexpr int kFirstChunk = kSizes.OfHead(kSlice, kIndex * kPieceWidth).first / kChunkWidth;
    constexpr int kChunks =
        Clamp(kSizes.chunks() - kFirstChunk, 0, Piece<kIndex>::kWidth / kChunkWidth);
    if (kIsOrdered) states_.tickets.WaitUntilFull();
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      if (target.queries_left <= 8 * second) break;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const float* x = &piece.sums[i * 8 + 2 * second];
        RedAdd4(target.sum.Chunk(kFirstChunk + i, second), x[0], x[1], x[4], x[5]);
      }
    }
  }

  const Params& p_;
  Shared& shared_;
  const int sharer_;
  PipelineStates states_;
};

}  // namespace jax_fattn::hopper::backward
