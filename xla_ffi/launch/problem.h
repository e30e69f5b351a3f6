// One call of our own kernels, as this device's shard has it.
#pragma once

#include "xla_ffi/kernels/attention/dropout.h"
#include "xla_ffi/kernels/attention/remainders.h"
#include "xla_ffi/kernels/attention/score.h"
#include "xla_ffi/kernels/common/type.h"
#include "xla_ffi/kernels/mask_cells/params.h"
#include "xla_ffi/kernels/sm80/tangents/params.h"
#include "xla_ffi/kernels/sm90/lists/params.h"
#include "xla_ffi/runtime/config.h"

namespace jax_fattn {

// All that a workspace depends on. The lowering asks with a Shape of its own.
struct Shape {
  int64_t rows = 1, kv_heads = 1, group = 1, q_len = 1, kv_len = 1, head_size = 8, value_size = 8;
  int64_t spans = 0;  // A row has so many, or room for so many runs of ids. A dense row has none.
  bool has_lengths = false, has_ids = false, is_paged = false;
  bool mask_differs_within_group = false;
  int64_t list_entries = 0, chunk_tokens = 0;  // See sm90/lists/params.h.
  int64_t multiprocessors = 0;  // The lowering's count, by which it has sized the workspace.
  // A masked forward may have a second config, and the device then picks the faster.
  Config config = {}, other_config = {};

  int64_t heads() const { return kv_heads * group; }
  int64_t sequence_count() const { return rows * (spans ? spans : 1); }
};

// An array that the call lacks is null.
struct Problem : Shape {
  Type type = Type::kNone,
       stored = Type::kNone;  // The query has the first, and the key the second.
  // [row, token, head, feature]. A pool has pages in place of rows.
  char *query = nullptr, *key = nullptr, *value = nullptr, *out = nullptr;
  char *dout = nullptr, *dquery = nullptr, *dkey = nullptr, *dvalue = nullptr;
  // The sizes of the key's and the value's vectors. Only the decoding kernel's may be unpadded.
  int64_t stored_sizes[2] = {};

  Sequences sequences;
  RowValues ids;             // [row, {keys, queries}]. A forward with no mask has only the first.
  Mask mask = {};            // The decoding and the short kernels get only its bits.
  bool is_key_mask = false;  // See decoding/params.h.
  Matrices<int32_t> tickets = {};  // See sm90/backward/tickets.cuh.
  mask_cells::Params mask_cells = {};
  hopper::lists::KeyLists lists;

  ScoreParams score = {};
  size_t mod_gradient_bytes[ModParams::kMostTerms] = {};
  Dropout dropout;
  const float* sinks = nullptr;  // [row, head]

  RowValues seen_keys;         // A call that quantizes under a mask has a flag for each key.
  RowValues descale;           // FP8 inputs have three factors for each row.
  char* eight_bits = nullptr;  // This is room for the operands of 8-bit products.

  // These have an entry for each sequence. See decoding/params.h.
  RowValues page_table, cache_factors;
  const uint8_t* drafts = nullptr;
  int64_t drafts_stride = 0, draft_tokens = 0, pages = 0, page_size = 0;

  // [row, head, token]
  float *lse = nullptr, *dlse = nullptr, *max_logits = nullptr;
  bool has_lse_by_token = false;  // Format v1 has a ragged lse as [row, token, head].
  Remainders remainders;
  QueryScalars* scalars = nullptr;
  float* dquery_sum = nullptr;  // See sm80/query_sum.cuh.

  Matrices<char> dbias = {};
  Type dbias_type = Type::kNone;
  portable::Sharing sharing = {};

  portable::Tangents tangents;

  // These change a launch, and not its kernel.
  int64_t splits = 1;
  bool has_fixed_split = false;
  int64_t step_times[2] = {1, 1};  // A block takes so long for a step under each config.

  // Whether neighbouring rows share a bias that would not stay in L2 from one row to the next.
  bool GoesByRows() const {
    constexpr int64_t kCachedBytes = 8 << 20;
    const Matrices<char>& bias = score.bias;
    return bias.data && rows > 1 && bias.IndexOf(heads()) == 0 && bias.IndexOf(heads() - 1) > 0 &&
           heads() * bias.lines * bias.width > kCachedBytes;
  }
};

}  // namespace jax_fattn
