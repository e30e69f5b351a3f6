// What the host and the kernels that make a forward's 8-bit operands agree on.
#pragma once

#include "xla_ffi/kernels/attention/sequences.h"

namespace jax_fattn::hopper::eight_bits {

// So many keys are quantized together, and each half of them has a record of its scales.
inline constexpr int kBlockKeys = 128, kRecordKeys = 64;
inline constexpr int kCentreThreads = 1024, kIntegerThreads = 4 * kBlockKeys;
inline constexpr int kChunkKeys =
    256;  // A block finds the centres of the documents that start here.

// Each sixteen keys are stored in the order in which four lanes hold their logits. So a lane's
// weights are a fragment as they are, and its scales are neighbours.
constexpr int PlaceOfKey(int key) {
  return key / 16 * 16 + key % 8 / 2 * 4 + key / 8 % 2 * 2 + key % 2;
}

// A document's frame has its centre, in 16 bits, and then a byte for each feature. The feature of
// the keys is divided by two to the power of that byte, and that of the queries to that of the rest
// of kBalanceRange. So nothing overflows.
inline constexpr int kFrameBytesPerFeature = 3, kBalanceRange = 4;

// The keys of a row that have one id, as a bucket of a hash table. An empty one is all zeros.
struct Document {
  uint32_t id_plus_one;
  int32_t keys_from_first, end;
};

// A true dot product is `scale` times that of the integers times the key's scale, plus `shift`.
struct alignas(8) QueryScale {
  float scale, shift;
};

// Keys share scales, which spares the forward a product for each logit. A group is the keys that
// one lane holds: of sixteen, or with FP8 values of the whole block. Values share one for the
// block. In a block whose sizes are far apart, the shared scales are zero and each has its own.
struct ScaleRecord {
  static constexpr int kLines = 2;  // The TMA reads it as so many, since its lines are short.

  float of_groups[4][kRecordKeys / 16];  // [lane, sixteen]
  float of_values;
  alignas(32) float of_keys[kRecordKeys];  // [place]
  // [place]. A value's own scale is this power of two. It is NaN if the value is not finite.
  float value_powers[kRecordKeys];
};
static_assert(sizeof(ScaleRecord) % (16 * ScaleRecord::kLines) == 0);

struct Params {
  Sequences sequences;
  RowValues ids;        // [row, {keys, queries}]
  RowValues seen_keys;  // [row, key], beside a mask. It hides those with a zero from all queries.
  int32_t rows, kv_heads, group, q_len, kv_len;
  Divisor by_heads, by_queries, by_group;
  const char *query, *key, *value;

  Document* documents;  // [row, bucket], beside ids.
  char* frames;  // [row, kv head, byte]. Beside ids, [row, a document's first key, kv head, byte].
  char* integers[2];         // These are by Side, and [row, token, head, feature].
  QueryScale* query_scales;  // [row, head, token]
  ScaleRecord* records;      // [row, kv head, record]
  char* fp8_values;          // [row, kv head, block, feature, place]

  int Buckets() const { return 2 * kv_len; }
  int KeyBlocks() const { return CeilDiv(kv_len, kBlockKeys); }
  int Records() const { return KeyBlocks() * (kBlockKeys / kRecordKeys); }
  int QueryPitch() const { return q_len + q_len % 2; }
  int CentreChunks() const { return ids.data ? CeilDiv(kv_len, kChunkKeys) : 1; }
  int64_t Vectors(int side) const {
    return int64_t{rows} * kv_heads * (side == kQuerySide ? int64_t{group} * q_len : kv_len);
  }
};

}  // namespace jax_fattn::hopper::eight_bits
