// What the host and the portable kernels agree on.
#pragma once

#include "xla_ffi/kernels/attention/dropout.h"
#include "xla_ffi/kernels/attention/remainders.h"
#include "xla_ffi/kernels/attention/score.h"

namespace jax_fattn::portable {

// A kernel for each. That of dquery runs before the next two, and gives them their scalars. The
// last two are for rows whose keys fit one tile.
enum Pass { kForward, kDQuery, kDKeys, kDBias, kShortForward, kShortBackward };

constexpr bool IsShort(Pass pass) { return pass >= kShortForward; }

// The name is forward, dquery, dkeys, dbias, short_forward or short_backward.
constexpr Pass PassNamed(const char* name) {
  if (name[0] == 's') return name[6] == 'f' ? kShortForward : kShortBackward;
  return name[0] == 'f' ? kForward : name[1] == 'q' ? kDQuery : name[1] == 'k' ? kDKeys : kDBias;
}

inline constexpr int kMergeThreads = 128;

// A block holds some tokens of one side, in slabs, and tiles of the other side pass by in chunks.
inline constexpr int kSlabTokens = 16, kChunkTokens = 32;
inline constexpr int kStages = 2;  // A tile arrives in one while the other is read.

struct Tiling {
  int warps, slabs;  // The second is of one warp.
  int tile;
  bool holds_fragments;  // The held vectors stay in registers.
  int blocks;            // That a multiprocessor's registers must have room for.

  constexpr int held() const { return warps * slabs * kSlabTokens; }
};

// An odd count of 16 bytes, so that eight rows lie in different banks.
constexpr int PitchOf(int size, int bytes) { return CeilDiv(size, 16) * 16 * bytes + 16; }

// Shared memory is what a block holds throughout, and then its stages. Each has its vectors first.
struct Memory {
  // A tile of the bias, the kept keys and the mask's bits, which all have a line for some queries.
  struct Matrix {
    int start, pitch, lines;
    constexpr int end() const { return start + pitch * lines; }
  };
  // The bias of a block that makes its gradient is not in a stage.
  Matrix bias, kept_keys, bits;
  int fixed, stage;

  struct Contents {
    int head_size, value_size, bytes;
    int bias_bytes;
    bool bias_has_lines, has_kept_keys, has_bits;
    bool is_half;

    // P and dS pass through shared memory in a short backward. float16 would not hold dS.
    constexpr int turned_bytes() const { return is_half ? 4 : bytes; }
  };

  static constexpr Memory Of(Pass pass, const Tiling& tiling, const Contents& c) {
    const int head = PitchOf(c.head_size, c.bytes), both = head + PitchOf(c.value_size, c.bytes);
    if (IsShort(pass)) {
      const int turned = 2 * PitchOf(tiling.tile, c.turned_bytes());
      return {
          {}, {}, {}, tiling.tile * (pass == kShortForward ? head + both : 2 * both + turned), 0};
    }
    const int queries = pass == kDKeys ? tiling.tile : tiling.held();
    const int keys = pass == kDKeys ? tiling.held() : tiling.tile;
    const int vectors = (tiling.tile + (pass == kDBias) * queries) * both +
                        (pass >= kDKeys) * queries * sizeof(QueryScalars);
    // The pitches keep the lines that a warp reads together in different banks.
    const Matrix bias{pass == kDBias ? 0 : vectors,
                      keys * c.bias_bytes + (pass == kDKeys ? 16 : 32),
                      c.bias_bytes ? c.bias_has_lines ? queries : 1 : 0};
    const Matrix kept_keys{pass == kDBias ? vectors : bias.end(), 2 * keys, c.has_kept_keys};
    const Matrix bits{kept_keys.end(), 2 * keys, c.has_bits * queries / kQueriesPerWord};
    return {bias, kept_keys, bits,
            pass == kDBias ? bias.end() : tiling.held() * (pass == kForward ? head : both),
            bits.end()};
  }
};

// Numbers the heads that have one matrix of dbias together.
struct Sharing {
  static constexpr int kMostAxes = 8;

  // Neighbouring axes of [*batch, head], innermost first.
  struct Axis {
    Divisor length;
    bool is_shared;
  } axes[kMostAxes];
  int32_t axis_count;
  int32_t matrices, members;

  int HeadOf(uint32_t matrix, uint32_t member) const {
    int head = 0;
    NOT_UNROLLED
    for (int i = 0, inside = 1; i < axis_count; inside *= axes[i++].length.value) {
      const auto& [length, is_shared] = axes[i];
      const uint32_t own = is_shared ? member : matrix, rest = length.Quotient(own);
      head += (own - rest * length.value) * inside;
      member = is_shared ? rest : member, matrix = is_shared ? matrix : rest;
    }
    return head;
  }
};

// How the short kernels fill their tiles. A unit is one key/value head of one row. Its vectors are
// the queries of its group's heads, head by head.
struct Seating {
  int32_t shift;  // A unit has 2^shift seats for its vectors, and as many for its keys.
  Divisor steps;  // It takes so many tiles to seat its vectors.
  // A stream is the units that take the same seats of a block, one in each round. They share a
  // matrix of dbias, of which `matrices` counts one for each group.
  int32_t streams, rounds;
  Divisor matrices;
};

struct Params {
  Sequences sequences;
  bool sees_all;  // No length, span or band hides anything.
  Mask mask;      // Its strips are of queries, in every pass.
  RowValues ids;  // [row, {keys, queries}], only with a mask.
  ScoreParams score;
  Dropout dropout;
  int32_t rows, kv_heads;
  Divisor group, heads;
  int32_t q_len, kv_len, value_size;
  Divisor by_q_len;

  Divisor held_tiles, passing_tiles;  // The tiles in a row.
  // So many blocks that share a walk. Each has results of its own. A kernel merges those of a
  // forward, and the caller sums the others.
  Divisor splits;
  bool goes_by_rows;  // See HeadByRows.

  // [row, token, head, feature], but gradients have their splits between the first two.
  const char *query, *key, *value, *dout;
  char *out, *dquery, *dkey, *dvalue;
  const float* sinks;  // [row, head], or null.
  // [row, head, token], as in the Hopper kernels.
  float *lse, *max_logits;
  const float* dlse;
  QueryScalars* scalars;
  Remainders remainders;

  // [split, query, key], or for a bias of one line [split, warp, key].
  Matrices<char> dbias;
  bool is_dbias_wide;  // It is float32, whatever the bias is.
  Sharing sharing;

  // A split forward's results, by [row, head, token, split]. They count no sink.
  float* split_out;
  Totals* split_totals;

  Seating seating;
};

}  // namespace jax_fattn::portable
