// What the host and the portable kernels agree on.
#pragma once

#include "xla_ffi/kernels/attention/dropout.h"
#include "xla_ffi/kernels/attention/remainders.h"
#include "xla_ffi/kernels/attention/score.h"
#include "xla_ffi/kernels/sm80/passes.h"

namespace jax_fattn::portable {

// A block holds some tokens of one side, in slabs, and tiles of the other side pass by in chunks.
inline constexpr int kSlabTokens = 16, kChunkTokens = 32;
inline constexpr int kStepBytes = 32;  // One product sums over so much of a vector.

// These are the blocks of the small kernels.
inline constexpr int kMergeThreads = 128, kPrepareThreads = 4 * kChunkTokens,
                     kFinishThreads = 32 * kChunkTokens / kSlabTokens;

struct Tiling {
  int warps, slabs;  // The second is of one warp.
  int tile, stages;
  // The first so many steps of the held vectors of each size stay in registers. A tangent's
  // steps count after its vector's.
  int head_steps, value_steps;
  int blocks;  // That a multiprocessor's registers must have room for.
  int slices;  // See slices.cuh. All the rest is of one slice.

  constexpr int WidthOf(int size) const {
    return slices > 1 ? CeilDiv(size, 16 * slices) * 16 : size;
  }
  constexpr int held() const { return warps * slabs * kSlabTokens; }
  constexpr int threads(Pass pass) const { return 32 * warps * (1 + SharesSlabs(pass)); }

  // So many of those steps never enter shared memory. But dquery is made from the keys there.
  constexpr int fetched_steps(Pass pass, bool of_value) const {
    if (IsShort(pass) || (pass == kDBias && stages > 1)) return 0;
    return of_value ? value_steps : pass == kBackward ? 0 : head_steps;
  }
};

constexpr int StepsOf(int size, int bytes) { return CeilDiv(size, 16) * 16 * bytes / kStepBytes; }

// An odd count of 16 bytes, so that eight rows lie in different banks.
constexpr int PitchOf(int size, int bytes, int skipped_steps = 0) {
  const int steps = StepsOf(size, bytes) - skipped_steps;
  return steps > 0 ? steps * kStepBytes + 16 : 0;
}

// The scalars of a tile's queries lie field by field.
inline constexpr int kScalarFields = sizeof(QueryScalars) / 4;

// Shared memory is what a block holds throughout, and then its stages. Each has its vectors first.
struct Memory {
  // A tile of the bias, the kept keys and the mask's bits, which all have a line for some queries.
  struct Matrix {
    int start, pitch, lines;
    constexpr int end() const { return start + pitch * lines; }
  };
  // The bias of a block that makes its gradient is not in a stage.
  Matrix bias, kept_keys, bits;
  int ids;     // The segment ids of the step's keys, and then of its queries.
  int P, dS;   // Where warps that hold keys hand these on, after the held vectors.
  int ranges;  // What each of a warp's tokens sees. Only partial chunks ask.
  int fixed, stage;
  int dots;  // Where each thread shows its dot products to the other slices.

  struct Contents {
    int head_size, value_size, bytes;
    int bias_bytes;
    bool bias_has_lines, has_kept_keys, has_bits;
    bool is_half;
    Moving moving;
    bool uses_wgmma;  // Vectors then lie in swizzled panels.

    // P and dS pass through shared memory in a short backward. float16 would not hold dS.
    constexpr int turned_bytes() const { return is_half ? 4 : bytes; }

    // The rest are for the passes of tangents.
    constexpr int SizeOf(int vector) const { return vector < kValue ? head_size : value_size; }

    constexpr int StepsInRegisters(const Tiling& tiling, int vector) const {
      const int steps = StepsOf(SizeOf(vector), bytes);
      const int left =
          (vector < kValue ? tiling.head_steps : tiling.value_steps) - vector % 2 * steps;
      return left < 0 ? 0 : left < steps ? left : steps;
    }

    constexpr int StartOf(Pass pass, const Tiling& tiling, bool is_held, int vector) const {
      int pitches = 0;
      for (int i = 0; i < vector; ++i) {
        const int pitch = PitchOf(SizeOf(i), bytes, is_held * StepsInRegisters(tiling, i));
        if (moving.IsRead(pass, is_held, i))
          pitches += uses_wgmma ? CeilDiv(pitch / kStepBytes, 4) * 4 * kStepBytes : pitch;
      }
      return pitches * (is_held ? tiling.held() : tiling.tile);
    }
  };

  static constexpr Memory Of(Pass pass, const Tiling& tiling, const Contents& c) {
    const int head = PitchOf(c.head_size, c.bytes), both = head + PitchOf(c.value_size, c.bytes);
    if (IsShort(pass)) {
      const int turned = 2 * PitchOf(tiling.tile, c.turned_bytes());
      const int all = tiling.tile * (pass == kShortForward ? head + both : 2 * both + turned);
      return {{}, {}, {}, 0, 0, 0, 0, all, 0, 0};
    }
    const int queries = HoldsKeys(pass) ? tiling.tile : tiling.held();
    const int keys = HoldsKeys(pass) ? tiling.held() : tiling.tile;
    int held = PitchOf(c.head_size, c.bytes, tiling.fetched_steps(pass, false));
    if (pass != kForward) held += PitchOf(c.value_size, c.bytes, tiling.fetched_steps(pass, true));
    held *= tiling.held();
    int vectors = tiling.tile * both + (pass == kDBias) * held +
                  (pass >= kDKeys) * queries * sizeof(QueryScalars);
    // The pitches keep the lines that a warp reads together in different banks.
    Matrix bias{0, keys * c.bias_bytes + (HoldsKeys(pass) ? 16 : 32),
                c.bias_bytes ? c.bias_has_lines ? queries : 1 : 0};
    if (IsOfTangents(pass)) {  // The scalars and the bias come twice, the second time as tangents.
      held = c.StartOf(pass, tiling, true, kVectors);
      vectors = c.StartOf(pass, tiling, false, kVectors) + c.moving.bias * bias.end() +
                HoldsKeys(pass) * 2 * queries * sizeof(QueryScalars);
    }
    bias.start = pass == kDBias ? 0 : vectors;
    const Matrix kept_keys{pass == kDBias ? vectors : bias.end(), 2 * keys, c.has_kept_keys};
    const Matrix bits{kept_keys.end(), 2 * keys, c.has_bits * queries / kQueriesPerWord};
    const int dS = held + SharesSlabs(pass) * queries * keys * 4;
    const int ranges = pass == kDBias ? bias.end() : dS + (pass == kBackward) * queries * keys * 2;
    const int rows = (1 + SharesSlabs(pass)) * tiling.held();
    const int dots = ranges + rows * sizeof(Range);
    const int fixed = dots + (tiling.slices > 1) * rows * kChunkTokens * sizeof(float);
    const int stage = bits.end() + c.has_bits * (keys + queries) * 4;
    const int unit = c.uses_wgmma ? 1024 : 1;  // The swizzle repeats after so many bytes.
    return {bias,
            kept_keys,
            bits,
            bits.end(),
            held,
            dS,
            ranges,
            CeilDiv(fixed, unit) * unit,
            CeilDiv(stage, unit) * unit,
            dots};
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
  // Blocks go head by head, which keeps a head's vectors in L2. But after so many items the last
  // heads go together, so that no long walk starts late.
  int32_t early_items;
  Divisor last_heads;

  // [row, token, head, feature], but gradients have their splits between the first two.
  const char *query, *key, *value, *dout;
  char *out, *dquery, *dkey, *dvalue;
  const float* sinks;  // [row, head], or null.
  // [row, head, token], as in the Hopper kernels.
  float *lse, *max_logits;
  const float* dlse;
  QueryScalars* scalars;
  Remainders remainders;
  float* dquery_sum;  // See query_sum.cuh.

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
