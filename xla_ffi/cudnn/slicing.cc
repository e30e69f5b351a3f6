#include "xla_ffi/cudnn/slicing.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace jax_fattn::cudnn {
namespace {

constexpr int64_t kMaxGridSize = 65535;
constexpr int64_t kWorkspaceBudget = int64_t{3} << 29;  // 1.5 GiB

// Cuts each block into parts of at most `limit`: equal but for the last, so that they share a plan.
std::vector<Range> SplitBlocks(int64_t total, int64_t block, int64_t limit) {
  const int64_t size = CeilDiv(block, CeilDiv(block, std::max<int64_t>(limit, 1)));
  std::vector<Range> parts;
  for (int64_t first = 0; first < total; first += parts.back().count) {
    parts.push_back({first, std::min({size, block - first % block, total - first})});
  }
  return parts;
}

// The number of consecutive rows over which each bias has a single stride.
int64_t UniformRows(const Call& call) {
  // A launch has one seed and one set of FP8 factors, and each vmap element has its own.
  const size_t first_axis = call.seeds.data || call.descale.data ? call.mapped_dims : 0;
  int64_t rows = 1;
  for (size_t axis = call.batch_dims.size(); axis-- > first_axis; rows *= call.batch_dims[axis]) {
    const auto continues = [&](const LogitsOperand& operand) {
      return !operand.data || operand.batch_strides[axis] == rows * call.RowOffset(operand, 1);
    };
    if (call.batch_dims[axis] > 1 &&
        !(std::all_of(call.addends.begin(), call.addends.end(), continues) &&
          continues(call.dbias))) {
      break;
    }
  }
  return rows;
}

bool RowsShareBias(const Call& call) {
  return call.addends[0].data && call.rows > 1 && call.RowOffset(call.addends[0], 1) == 0;
}

// An upper estimate of the workspace for one key/value head of one row, and of one sequence.
struct Cost {
  int64_t per_row = 0, per_sequence = 0;
};

Cost WorkspaceCost(const Call& call) {
  const Problem& p = call.problem;
  // A dropout mask depends on the launch, so the forward is then cut as any backward would be.
  const bool has_dropout = p.dropout_rate > 0;
  if (!p.is_backward && !has_dropout) return {};
  Cost cost;
  cost.per_row = 4 * call.group * (p.q_len * p.qk_dim + p.kv_len * (p.qk_dim + p.v_dim));
  const bool may_have_dbias = has_dropout ? call.addends[0].data : call.dbias.data;
  if (p.deterministic || may_have_dbias) {
    // cuDNN stores the gradient of the logits, in whole tiles.
    cost.per_sequence = 2 * call.group * CeilDiv<int64_t>(p.q_len, 128) *
                        CeilDiv<int64_t>(p.kv_len, 128) * 128 * 128;
  }
  return cost;
}

// The most that one launch takes of a block of rows and key/value heads.
struct Limits {
  int64_t rows, heads, sequences;
};

Limits LimitsWithin(const Call& call, int64_t all_rows, int64_t all_heads, int64_t budget) {
  const Cost cost = WorkspaceCost(call);
  const int64_t per_row = call.sequences.per_row;
  const int64_t pair_cost = cost.per_row + per_row * cost.per_sequence;
  const int64_t pairs = pair_cost ? budget / pair_cost : std::numeric_limits<int64_t>::max();
  const int64_t heads = std::clamp<int64_t>(kMaxGridSize / call.group, 1, all_heads);
  const int64_t rows = std::clamp<int64_t>(kMaxGridSize / per_row, 1, all_rows);
  if (RowsShareBias(call) && rows > 1) {
    // Rows first, so that cuDNN sums their dbias itself.
    const int64_t some_rows = std::clamp<int64_t>(pairs, 1, rows);
    return {some_rows, std::min(heads, pairs / some_rows), kMaxGridSize};
  }
  if (pairs >= all_heads && heads == all_heads) {
    return {std::min(rows, pairs / heads), heads, kMaxGridSize};
  }
  if (!call.is_ragged()) return {1, std::min(heads, pairs), kMaxGridSize};
  // Ragged accumulators span all heads of a row, however few of them a launch has.
  if (!cost.per_sequence) return {1, heads, kMaxGridSize};
  const int64_t spare = budget - all_heads * cost.per_row;
  return {1, std::min(heads, spare / (per_row * cost.per_sequence)),
          std::min(kMaxGridSize, spare / cost.per_sequence)};
}

std::vector<Slice> SliceWithin(const Call& call, int64_t budget) {
  const int64_t block_rows = call.block_rows ? call.block_rows : UniformRows(call);
  const int64_t block_heads = call.block_heads ? call.block_heads : call.kv_heads;
  const Limits limits = LimitsWithin(call, block_rows, block_heads, budget);
  std::vector<Slice> slices;
  for (Range rows : SplitBlocks(call.rows, block_rows, limits.rows)) {
    for (Range heads : SplitBlocks(call.kv_heads, block_heads, limits.heads)) {
      const int64_t count = rows.count * call.sequences.per_row;
      for (Range sequences : SplitBlocks(count, count, limits.sequences)) {
        slices.push_back({rows, heads, sequences});
      }
    }
  }
  return slices;
}

// Whether dbias passes through a partial result and a float32 total, which need room too.
bool AccumulatesDBias(const Call& call, const std::vector<Slice>& slices) {
  const LogitsOperand& bias = call.addends[0];
  if (!bias.data || !WorkspaceCost(call).per_sequence) return false;
  std::vector<int64_t> offsets;
  for (const Slice& slice : slices) offsets.push_back(SliceOffset(call, bias, slice));
  std::sort(offsets.begin(), offsets.end());
  return std::adjacent_find(offsets.begin(), offsets.end()) != offsets.end() ||
         (call.dbias.data && !call.dbias.token_stride);
}

bool GainsFromSwap(const Call& call, const Slice& slice) {
  const RowValues* lengths = call.sequences.lengths;
  const bool differs_by_row =
      lengths[0].data || lengths[1].data || call.ids.data || call.seeds.data;
  return RowsShareBias(call) && call.addends[0].head_stride && call.group == 1 &&
         slice.rows.count > 1 && !differs_by_row;
}

}  // namespace

int64_t SliceOffset(const Call& call, const LogitsOperand& operand, const Slice& slice) {
  return call.RowOffset(operand, slice.rows.first) +
         slice.kv_heads.first * call.group * operand.head_stride;
}

std::vector<Slice> SliceCall(const Call& call) {
  std::vector<Slice> slices = SliceWithin(call, kWorkspaceBudget);
  // With dropout, the forward cannot know what the backward will accumulate, so both assume it.
  const bool may_accumulate = call.problem.dropout_rate > 0 ? call.addends[0].data != nullptr
                                                            : AccumulatesDBias(call, slices);
  if (may_accumulate) slices = SliceWithin(call, kWorkspaceBudget / 4);
  for (Slice& slice : slices) {
    slice.is_swapped = GainsFromSwap(call, slice);
    if (call.dbias.data) slice.dbias_offset = SliceOffset(call, call.dbias, slice);
  }
  std::stable_sort(slices.begin(), slices.end(),
                   [](const Slice& a, const Slice& b) { return a.dbias_offset < b.dbias_offset; });
  return slices;
}

Problem ProblemOf(const Call& call, const Slice& slice, int device) {
  Problem p = call.problem;
  p.device = device;
  p.batch = slice.sequences.count;
  p.kv_heads = slice.kv_heads.count;
  p.q_heads = p.kv_heads * call.group;
  p.deterministic &= p.is_backward;

  const auto tokens_first = [](int64_t tokens, int64_t heads, int64_t size) {
    return Strides{tokens * heads * size, size, heads * size};
  };
  const int64_t kv_tokens = p.is_paged() ? p.page_size : p.kv_len;
  p.query = tokens_first(p.q_len, call.q_heads(), p.qk_dim);
  p.out = tokens_first(p.q_len, call.q_heads(), p.v_dim);
  p.key = tokens_first(kv_tokens, call.kv_heads, p.qk_dim);
  p.value = tokens_first(kv_tokens, call.kv_heads, p.v_dim);

  for (int i = 0; i < kMaxAddends && call.addends[i].data; ++i) {
    const LogitsOperand& addend = call.addends[i];
    const int64_t row_stride = slice.rows.count > 1 ? call.RowOffset(addend, 1) : 0;
    p.addends[i] = {addend.type, {row_stride, addend.head_stride, addend.token_stride}};
  }
  p.has_dbias = call.dbias.data != nullptr;
  p.ids_stride = call.ids.stride;
  p.page_table_stride = call.page_table.stride;
  const RowValues* lengths = call.sequences.lengths;
  p.has_lengths = call.mask_padding || call.is_ragged() || lengths[0].data || lengths[1].data;
  if (call.is_ragged()) {
    p.total_q = slice.rows.count * p.q_len;
    p.total_kv = slice.rows.count * p.kv_len;
  }

  if (slice.is_swapped) {
    p.batch = std::exchange(p.q_heads, p.batch);
    p.kv_heads = p.q_heads;
    for (Strides* strides : {&p.query, &p.key, &p.value, &p.out}) {
      std::swap(strides->batch, strides->head);
    }
    for (Addend& addend : p.addends) std::swap(addend.strides.batch, addend.strides.head);
  }

  // cuDNN reads a dense lse only if it is packed heads first, and a ragged one tokens first.
  p.has_stats = call.lse != nullptr;
  p.stats = p.is_ragged() ? tokens_first(p.q_len, call.q_heads(), 1)
                          : Strides{p.q_heads * p.q_len, p.q_len, 1};
  return p;
}

}  // namespace jax_fattn::cudnn
