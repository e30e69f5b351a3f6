// What the host and the decoding kernels of both engines agree on.
#pragma once

#include "xla_ffi/kernels/attention/remainders.h"
#include "xla_ffi/kernels/attention/score.h"
#include "xla_ffi/kernels/attention/sequences.h"
#include "xla_ffi/kernels/common/queue.h"

namespace jax_fattn::decoding {

// A sequence's vectors of one key/value head go token by token, and in a token by the group's
// heads. A sequence with more than a unit of them counts as one with many queries.
inline constexpr int kUnitVectors = 64;

// Under a mask, a head's keys are listed in octets: those of which some query sees any. An entry
// has an octet's number, and below that a bit for each key that is seen.
inline constexpr int kOctet = 8, kOctetsOfAThread = 4;

inline constexpr int kListThreads = 1024, kScheduleThreads = 1024, kMergeThreads = 256;
inline constexpr int kMergeBlocks = 3;  // So many run on a multiprocessor.

inline constexpr int kSaturated = 1 << 20;  // A block's sum of such terms fits 32 bits.

inline constexpr int kUnsplitKeys = 512;  // A cache that holds no more is not worth the merge.
inline constexpr int kFixedSplitKeys = 1024;

// A fixed split gives a sequence at most so many splits, divided by its queries. A dense cache can
// afford more, since its keys take memory whatever the lengths are.
constexpr int64_t FixedSplits(int64_t keys, bool is_paged) {
  return is_paged || keys < 16 * 64 ? 16 : keys / 64;
}

// A sequence that has queries. The schedule lists them from the queue's end to its start.
struct alignas(16) Scheduled {
  int32_t sequence;              // It is counted over all rows.
  int32_t first_query, queries;  // They count in its row.
  int32_t keys, splits;          // Under a mask, the keys are those of its longest list.
  // Running totals, which include it: of items, and of vectors before and after they are merged.
  int32_t items, slots, merged;
};

struct Schedule {
  // The items of sequences with many queries, and then the rest. `next` and `count` are indices.
  WorkQueue queues[2];
  int32_t first_blocks;  // These start on the first queue, and the others on the second.
  int32_t sequences, merged;
};

struct Params {
  Sequences sequences;    // A window, like the table and all up to the score, has an entry for each
                          // sequence.
  RowValues table;        // It is absent for a dense cache, whose rows are its pages.
  RowValues factors;      // These are floats, [head, {key, value}], for FP8.
  const uint8_t* drafts;  // [new token, new token], or null.
  int64_t drafts_stride;
  int32_t draft_tokens;
  ScoreParams score;
  Matrices<uint16_t> bits;  // As Mask::bits. They count the band and the lengths too.
  bool is_key_mask;         // All vectors of a key/value head see the same keys.

  int32_t rows, kv_heads, group, q_len, value_size;
  int32_t pages, workers;
  Divisor page_size, per_row, by_group, key_tile, item_vectors;
  int32_t most_slots;
  bool has_fixed_split;  // It follows from the sequence alone, and so do its bits.

  const char *query, *key, *value;
  const float* sinks;  // [row, head], or null.
  void* out;
  float *lse, *max_logits;  // [row, head, token], or null. Neither counts the sink.
  Remainders remainders;

  // The workspace.
  Schedule* schedule;
  Scheduled* scheduled;
  int32_t *lists, *list_lengths;  // [row, key/value head, entry], and without the last axis.
  // These are indexed by a split sequence's [split, key/value head, vector]. They count no sink.
  float* split_out;
  Totals* split_totals;

  int octets() const { return bits.width / kOctet; }
  int RowOf(const Scheduled& own) const { return per_row.Quotient(own.sequence); }
  int ItemsPerHead(const Scheduled& own) const {
    return item_vectors.RoundedUp(own.queries * group);
  }

  Edges EdgesOf(const Scheduled& own) const {
    return sequences.EdgesOf(own.sequence, own.queries, own.keys);
  }

  // What any vector of the `number`-th item of a head sees.
  Range KeysOf(const Scheduled& own, int number) const {
    const Range band = EdgesOf(own).KeysOf(0);
    const auto within = [](int x, int low, int high) {
      return x < low ? low : x > high ? high : x;
    };
    const int first = by_group.Quotient(number * item_vectors.value);
    const int last =
        within(by_group.Quotient((number + 1) * item_vectors.value - 1), 0, own.queries - 1);
    const int begin = within(band.begin + first, 0, own.keys);
    return {begin, band.end > band.begin ? within(band.end + last, begin, own.keys) : begin};
  }

  ResultPlace PlaceOf(int row, int first_query, int kv_head, uint32_t vector) const {
    const int heads = kv_heads * group, head = kv_head * group + by_group.Remainder(vector);
    const int token = first_query + by_group.Quotient(vector), of_all = row * heads + head;
    return {(row * q_len + token) * heads + head, of_all * q_len + token, of_all};
  }
};

struct MergeParams {
  Params p;
  bool is_half, is_wide;
};

}  // namespace jax_fattn::decoding
