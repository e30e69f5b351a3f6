// A block owns a tile of dbias. It makes the logits' gradient again for each head and row that
// shares the tile, and sums them in registers, in a fixed order.
#pragma once

#include "xla_ffi/kernels/sm80/ds.cuh"

namespace jax_fattn::portable {

class BiasGradient {
  // One head's queries, against the block's keys.
  struct Member {
    int head, row, first;
  };

 public:
  // Neighbouring blocks have the tiles of one matrix, and so read the same vectors.
  INLINE explicit BiasGradient(const Params& p) : p_(p), scorer_(p) {
    key_ = p.passing_tiles.Remainder(blockIdx.x) * kTile;
    int rest = p.passing_tiles.Quotient(blockIdx.x);
    if (kBiasHasLines)
      query_ = p.held_tiles.Remainder(rest) * kHeldTokens, rest = p.held_tiles.Quotient(rest);
    split_ = uint32_t(rest) / p.sharing.matrices, matrix_ = rest - split_ * p.sharing.matrices;
  }

  INLINE void Run() {
    const Sequences& all = p_.sequences;
    const bool rows_differ = !kBiasHasLines || kHasScales || all.lengths[0].data ||
                             all.lengths[1].data || all.window.data;
    CopyBias(p_.score.bias, p_.sharing.HeadOf(matrix_, 0), {query_, key_}, 0);
    RunSteps(
        {ShareOf(p_, p_.sharing.members * (kBiasHasLines ? 1 : p_.held_tiles.value), split_)},
        [&](int candidate) {
          const int index = IndexOf(candidate);
          const auto [head, row, first] = MemberAt(index);
          const Range seen = SeenByBlock(p_, row, first);
          Verdict verdict = JudgeByCells(p_, head, first, key_, index);
          verdict.is_wanted &= seen.begin < key_ + kTile && seen.end > key_;
          return verdict;
        },
        [&] { scorer_.SetTokens(0, query_); }, [] {},
        [&](Step step, uint32_t stage) { Load(step, stage); },
        [&](Step step, uint32_t stage) {
          const Member member = MemberAt(step.index);
          if (rows_differ) scorer_.SetTokens(member.row, member.first);
          scorer_.SetHead(member.head);
          Add(member, step, stage);
        });
    kBiasHasLines ? StoreLines() : StoreColumnSums();
  }

 private:
  // An index has the head in place of its number among the members.
  INLINE int IndexOf(int candidate) const {
    if (kBiasHasLines) return p_.sharing.HeadOf(matrix_, candidate);
    const Divisor& tiles = p_.held_tiles;
    return p_.sharing.HeadOf(matrix_, tiles.Quotient(candidate)) * tiles.value +
           tiles.Remainder(candidate);
  }

  INLINE Member MemberAt(int index) const {
    const int head = kBiasHasLines ? index : p_.held_tiles.Quotient(index);
    return {head, p_.heads.Quotient(head),
            kBiasHasLines ? query_ : p_.held_tiles.Remainder(index) * kHeldTokens};
  }

  INLINE void Load(Step step, uint32_t stage) const {
    const Member member = MemberAt(step.index);
    const Pair<true> queries(stage);
    const Pair<false> keys(queries.value.End());
    // The scalars of padding were never written.
    const Range live{
        0, p_.sees_all ? p_.q_len : int(p_.sequences.Get(member.row, 0, kQuerySide).length)};
    queries.CopyQueries(p_, member.head, member.first, live);
    keys.CopyKeys(p_, member.head, key_, {0, p_.kv_len});
    ScalarTile<kHeldTokens>(keys.value.End()).Copy(p_, member.head, member.first, live);
    CopyMatrices(p_, step, member.head, {member.first, key_}, stage);
  }

  INLINE void Add(const Member& member, Step step, uint32_t stage) {
    const Pair<true> queries(stage);
    const Pair<false> keys(queries.value.End());
    HeldPair held;
    held.Fetch(p_, member.head, member.first), held.Take(queries);
    QueryScalars scalars[kSlabs][2];
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      scalars[i / 2][i % 2] =
          ScalarTile<kHeldTokens>(keys.value.End()).Of(scorer_.Token(i / 2, i % 2) - member.first);
    }
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int first = key_ + chunk * kChunkTokens;
      if (scorer_.reach().Misses(first)) continue;
      const Differentiated own(p_, scorer_, scorer_.ChunkAt(first, step, stage, chunk), held, keys,
                               scalars);
#pragma unroll
      for (int i = 0; i < kSlabs * 2 * kLaneColumns; ++i)
        sums_[chunk][i % kSlabs][i / kSlabs] += own.dS[i % kSlabs][i / kSlabs];
    }
  }

  INLINE void Store(int line, int chunk, const float (&x)[kLaneColumns]) const {
    const int key = key_ + chunk * kChunkTokens + FirstColumnOfLane();
    if (key >= p_.kv_len || Slice() > 0) return;
    StoreToDBias(p_, p_.sharing.HeadOf(matrix_, 0), line, key, x);
  }

  INLINE void StoreLines() const {
    const int first = query_ + Warp() * kWarpTokens + FirstRowOfLane();
#pragma unroll
    for (int i = 0; i < 2 * kSlabs * kChunks; ++i) {
      const int chunk = i % kChunks, second = i / kChunks % 2, slab = i / kChunks / 2;
      float x[kLaneColumns];
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j) x[j] = sums_[chunk][slab][ElementOf(second, j)];
      const int query = first + slab * kSlabTokens + second;
      if (query < p_.q_len) Store(split_ * p_.q_len + query, chunk, x);
    }
  }

  INLINE void StoreColumnSums() const {
    const int line = split_ * kTiling.warps + Warp();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      float x[kLaneColumns] = {};
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j) {
#pragma unroll
        for (int i = 0; i < 2 * kSlabs; ++i) x[j] += sums_[chunk][i / 2][ElementOf(i % 2, j)];
#pragma unroll
        for (int bit = 4; bit < 32; bit *= 2) x[j] += __shfl_xor_sync(~0u, x[j], bit);
      }
      if (Lane() < 4) Store(line, chunk, x);
    }
  }

  const Params& p_;
  int matrix_, split_, query_ = 0, key_;
  Scorer scorer_;
  Logits sums_[kChunks][kSlabs] = {};
};

}  // namespace jax_fattn::portable
