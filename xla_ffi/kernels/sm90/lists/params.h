// What the host and the kernels for lists of keys agree on. docs/internals/lists.md has the design.
//
// A lane of work here is a row of the batch with one key/value head. It is called a pair.
#pragma once

#include "xla_ffi/kernels/attention/remainders.h"
#include "xla_ffi/kernels/attention/score.h"
#include "xla_ffi/kernels/sm90/tensor_map.h"

namespace jax_fattn::hopper::lists {

inline constexpr int kRows = 64;  // A tile has so many vectors of queries, and a latent's of keys.
inline constexpr int kLatentValueSize = 512;
inline constexpr int kLatentSharedBytes = 227 << 10;
inline constexpr int kLatentThreads = 384, kPassThreads = 256;
inline constexpr int kBlockForwardThreads = 128, kBlockBackwardThreads = 256;
inline constexpr int kKeptWords = 5;  // Each thread keeps so many words of a tile, for key weights.
inline constexpr int kPlacesOfASummer = 8;  // A block of the ordered sum looks at so many.

// XLA has applied every mask. Each array starts with the pair.
struct KeyLists {
  const int32_t* indices = nullptr;  // [token, entry]: a key or a block, or -1.
  const int32_t* ends = nullptr;     // [token]: a latent's list has only -1 from here on.
  const uint32_t* bits = nullptr;    // [token, entry, word]: the visible keys of a block.
  // [chunk, place]: a chunk's indices in ascending order with -1 last, and the entries they are of.
  const int32_t *sorted_indices = nullptr, *sorted_entries = nullptr;
  // [token, entry]. For a latent it is [token, warp, entry], and XLA adds up the warps.
  float* weights = nullptr;
};

// One entry's share of a vector of the output or of dquery is in 16-bit steps. These go with it.
struct alignas(16) ForwardShare {
  float reference, exact, rounded;  // These are as in Totals.
  float step;
};
struct alignas(16) BackwardShare {
  float steps[4];  // Each panel has its own.
};

// A query's weights are relative to exp(reference), and are then multiplied by the factor.
struct alignas(8) Normalizer {
  float reference, factor;
};

#ifdef __CUDACC_RTC__
using Word = uint4;
#else
struct alignas(16) Word {};
#endif

struct BlockTiling {
  int head_size, value_size, group, key_tile, stages;

  constexpr int head_width() const { return CeilDiv(head_size, kPanelWidth) * kPanelWidth; }
  constexpr int value_width() const { return CeilDiv(value_size, kPanelWidth) * kPanelWidth; }
  constexpr int step_entries() const { return kRows / group; }
  constexpr int most_run_entries() const { return step_entries() * (group > 2 ? 32 : 8); }
  constexpr int run_places() const { return most_run_entries() + CeilDiv(kRows, 4 * group) * 4; }

  constexpr int shared_bytes(bool is_backward) const {
    const int both = 2 * (head_width() + value_width());
    const int of_stage = is_backward ? both + sizeof(QueryScalars) : 2 * head_width();
    return key_tile * both + stages * kRows * of_stage + is_backward * 4 * kRows * key_tile +
           28 * run_places();
  }
};

struct Params {
  KeyLists lists;
  ScoreParams score;
  int32_t q_len, kv_len, group, count, chunk_tokens;
  Divisor kv_heads, by_count;
  int64_t row_keys;  // The keys of rows lie so far apart. All rows share a pool.

  const char *query, *key, *value, *dout;
  const float* sinks;
  // [row, token, head]. In place of `dslope` is the pair's LastFactor.
  const QueryScalars* scalars;
  char *out, *dquery, *dkey, *dvalue;
  float *lse, *max_logits;
  Remainders remainders;

  // A launch takes some tokens of some pairs. Those are whole chunks.
  int32_t first_pair, pairs, first_token, first_chunk, launch_chunks, chunks;
  Divisor tokens;
  Divisor units;              // A latent's group is cut into so many tiles.
  int32_t run_entries, runs;  // A block takes a run of a chunk's sorted entries.

  // The workspace.
  Word* kept;  // [block, tile, word, thread]
  // These have one for each pair of the launch, entry of its chunks and head of the group.
  Word *shares, *fine_shares;
  void* share_scalars;
  Normalizer* normalizers;  // [pair of the launch, token, head]
  // [pair, key, feature], with the key's features before the value's. See key_sums.cuh.
  float* sums;
  int64_t summed_keys;
  float* query_sums;  // They replace a backward's shares. See query_sums.cuh.
  float* slots;  // An ordered backward leaves here what it would add to the sums at the same time.

  // Only a call that sorts its lists may ask, since any other has one chunk of any size.
  int chunk_entries() const { return chunk_tokens * count; }
  int64_t ListOf(int pair, int token) const { return int64_t{pair} * q_len + token; }
  int64_t FirstPlace(int pair) const {
    return (int64_t{pair} * chunks + first_chunk) * chunk_entries();
  }
  // The entry is counted from the launch's first token on. So is the pair.
  int64_t ShareOf(int pair, int entry) const {
    return (int64_t{pair} * launch_chunks * chunk_entries() + entry) * group;
  }
  // These give the group's first.
  int64_t VectorOf(int pair, int token) const {
    const int64_t row = kv_heads.Quotient(pair);
    return ((row * q_len + token) * kv_heads.value + kv_heads.Remainder(pair)) * group;
  }
  int64_t ScalarOf(int pair, int token) const { return int64_t{pair} * group * q_len + token; }
  int64_t FirstKeyOf(int pair) const {
    return kv_heads.Quotient(pair) * row_keys * kv_heads.value + kv_heads.Remainder(pair);
  }
};

}  // namespace jax_fattn::hopper::lists
