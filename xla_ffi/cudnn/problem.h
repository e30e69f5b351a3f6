// What one cuDNN graph computes. The graph is built from a Problem alone, so it is the cache key.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "xla_ffi/kernels/common/type.h"

namespace jax_fattn::cudnn {

// Strides count in elements. The last dimension of every tensor is contiguous.
struct Strides {
  int64_t batch = 0, head = 0, token = 0;
};

// A tensor added to the logits. A stride of zero shares it along that dimension.
struct Addend {
  Type type = Type::kNone;
  Strides strides;
};

// The first addend is the bias, the only one that can have a gradient.
inline constexpr int kMaxAddends = 3;
inline constexpr int64_t kUnbounded = -1;

// Every member is eight bytes wide: with no padding, problems compare and hash as bytes.
struct Problem {
  int64_t device = 0;
  int64_t is_backward = 0;
  Type type = Type::kNone;
  int64_t batch = 0, q_heads = 0, kv_heads = 0, q_len = 0, kv_len = 0, qk_dim = 0, v_dim = 0;
  Strides query, key, value, out, stats;
  int64_t has_stats = 0;

  double scale = 1, soft_cap = 0, dropout_rate = 0;
  int64_t left = kUnbounded, right = kUnbounded, bottom_right = 0;
  int64_t has_lengths = 0;
  int64_t deterministic = 0;

  std::array<Addend, kMaxAddends> addends;
  int64_t has_dbias = 0;
  int64_t ids_stride = 0;  // Between batch entries; zero without segment ids.

  int64_t total_q = 0, total_kv = 0;  // Tokens in the buffers; zero unless ragged.
  int64_t pages = 0, page_size = 0, page_table_stride = 0;

  bool is_ragged() const { return total_q > 0; }
  bool is_paged() const { return pages > 0; }
  bool operator==(const Problem& other) const;
};

struct ProblemHash {
  size_t operator()(const Problem& problem) const;
};

std::string Describe(const Problem& problem);

// dbias is packed, shared where the bias is, and always has a row for each query.
Strides DBiasStrides(const Problem& problem);
int64_t DBiasPlanes(const Problem& problem);

// The tensors of a graph. Values are cuDNN's tensor ids, and index Pointers.
enum Port : int64_t {
  kQuery = 1,
  kKey,
  kValue,
  kOut,
  kStats,
  kDOut,
  kDQuery,
  kDKey,
  kDValue,
  kDBias,
  kAddend,
  kQLengths = kAddend + kMaxAddends,
  kKVLengths,
  kQueryOffsets,
  kKeyOffsets,
  kValueOffsets,
  kOutOffsets,
  kStatsOffsets,
  kQueryIds,
  kKeyIds,
  kSeed,
  kSeedOffset,
  kKeyPageTable,
  kValuePageTable,
  kDescaleQuery,
  kDescaleKey,
  kDescaleValue,
  kDescaleProbs,
  kScaleProbs,
  kScaleOut,
  kAmaxProbs,
  kAmaxOut,
  kPortCount,
};

using Pointers = std::array<void*, kPortCount>;

}  // namespace jax_fattn::cudnn
