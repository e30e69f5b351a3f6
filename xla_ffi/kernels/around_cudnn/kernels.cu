// The small kernels that run around cuDNN's. Each strides over its work and uses no shared memory
// or warp operation, so the tests also run them on the host, as a grid of one thread.
#ifdef __CUDACC__
#include "xla_ffi/kernels/common/floats.cuh"
#endif

#include "xla_ffi/kernels/around_cudnn/params.h"

namespace jax_fattn {
namespace {

__device__ int64_t FirstIndex() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ int64_t GridSize() { return int64_t{gridDim.x} * blockDim.x; }

// Head sizes are multiples of 16 bytes, so every token is a whole number of these.
struct alignas(16) Chunk {
  uint32_t words[4];
};

__device__ void ZeroChunks(void* data, int64_t index, int64_t bytes, int64_t lane, int64_t lanes) {
  Chunk* chunks = reinterpret_cast<Chunk*>(static_cast<char*>(data) + index * bytes);
  for (int64_t i = lane; i < bytes / 16; i += lanes) chunks[i] = Chunk{};
}

__device__ void WriteScalars(const PrepareLaunch& p) {
  // Probabilities are at most 1; scaled up, they use the range of FP8.
  constexpr float kProbsScale = 256;
  LaunchScalars scalars{};
  if (p.seed) {
    scalars.seed[0] = p.seed[0];
    scalars.seed[1] = p.seed[1] + static_cast<uint32_t>(p.first_sequence);
  }
  for (int i = 0; p.descale && i < 3; ++i) scalars.descale[i].value = p.descale[i];
  scalars.scale_probs.value = kProbsScale;
  scalars.descale_probs.value = 1 / kProbsScale;
  scalars.scale_out.value = 1;
  *p.scalars = scalars;
}

__device__ void Clear(const ClearDeadTokens& p) {
  for (int t = 0; t < p.target_count; ++t) {
    const ClearDeadTokens::Target& target = p.targets[t];
    const int64_t tokens = p.sequences.tokens[target.side];
    for (int64_t i = FirstIndex(); i < p.rows * tokens * kLanesPerToken; i += GridSize()) {
      const int64_t index = i / kLanesPerToken, lane = i % kLanesPerToken;
      const int64_t row = index / tokens, token = index - row * tokens;
      if (p.sequences.IsLive(row, token, target.side)) continue;
      if (!p.skips_padding || !p.sequences.IsPadding(row, token, target.side)) {
        ZeroChunks(target.data, index, target.token_bytes, lane, kLanesPerToken);
      }
      for (int64_t head = lane; p.lse && head < p.heads; head += kLanesPerToken) {
        p.lse[row * p.heads * tokens + head * p.lse_head_stride + token * p.lse_token_stride] =
            -Infinity();
      }
    }
  }
}

__device__ float Widened(uint16_t bits, bool is_bfloat16) {
  return (is_bfloat16 ? Unpack<BFloat16>(bits) : Unpack<Float16>(bits)).x;
}

// Judges a query whose lse is that low, which its dot products may have made it too. `row` and
// `head` are counted in the launch.
__device__ bool IsMasked(const ClearMaskedRows& p, int64_t row, int64_t head, int64_t query,
                         float lse) {
  const Sequences& all = p.sequences;
  const int64_t of_all = p.first_row + row, keys = all.Get(of_all, 0, kKeySide).length;
  const int64_t queries = all.Get(of_all, 0, kQuerySide).length;
  const auto [begin, end] = all.EdgesOf<int64_t>(of_all, queries, keys).KeysOf(query);
  const int32_t* ids = p.ids.data + of_all * p.ids.stride;
  for (int64_t key = Clamp(begin, 0, keys); key < Clamp(end, 0, keys); ++key) {
    if (p.ids.data && ids[key] != ids[all.tokens[kKeySide] + query]) continue;
    float bias = 0;
    for (int i = 0; i < p.addend_count; ++i) {
      const auto& [data, row_stride, head_stride, token_stride, is_wide] = p.addends[i];
      const int64_t at = row * row_stride + head * head_stride + query * token_stride + key;
      bias += is_wide ? static_cast<const float*>(data)[at]
                      : Widened(static_cast<const uint16_t*>(data)[at], p.is_bfloat16);
    }
    if (bias >= kMaskingBias) return false;
    // Hidden keys hold the weight, as in padding. That spares the rest of the walk.
    if (lse <= 0.999f * bias && lse >= 1.001f * bias) return true;
  }
  return true;
}

}  // namespace

extern "C" __global__ void prepare_launch(const __grid_constant__ PrepareLaunch p) {
  Clear(p.clear);
  if (FirstIndex() == 0) WriteScalars(p);
  const Sequences& sequences = p.sequences;
  for (int64_t i = FirstIndex(); i < p.count; i += GridSize()) {
    const int64_t row = (p.first_sequence + i) / sequences.per_row;
    const int64_t index = (p.first_sequence + i) % sequences.per_row;
    const Extent extents[2] = {sequences.Get(p.first_row + row, index, kQuerySide),
                               sequences.Get(p.first_row + row, index, kKeySide)};
    // cuDNN mishandles a sequence that is empty on one side only.
    const bool is_empty = extents[kQuerySide].length == 0 || extents[kKeySide].length == 0;
    for (int side = 0; side < 2; ++side) {
      p.lengths[side][i] = is_empty ? 0 : static_cast<int32_t>(extents[side].length);
    }
    for (int tensor = 0; sequences.spans.data && tensor < kRaggedTensors; ++tensor) {
      const int side = tensor == 1 || tensor == 2 ? kKeySide : kQuerySide;
      const int64_t start = row * sequences.tokens[side] + extents[side].start;
      p.offsets[tensor][i] = start * p.token_strides[tensor];
      if (i == p.count - 1) {
        p.offsets[tensor][p.count] = (start + extents[side].length) * p.token_strides[tensor];
      }
    }
  }
}

extern "C" __global__ void clear_dead_tokens(const __grid_constant__ ClearDeadTokens p) {
  Clear(p);
}

extern "C" __global__ void clear_masked_rows(const __grid_constant__ ClearMaskedRows p) {
  const int64_t tokens = p.sequences.tokens[kQuerySide];
  for (int64_t i = FirstIndex(); i < p.rows * p.own_heads * tokens; i += GridSize()) {
    const int64_t token = i % tokens, own_head = i / tokens % p.own_heads;
    const int64_t own_row = i / tokens / p.own_heads;
    const int64_t row = p.first_row + own_row, head = p.first_head + own_head;
    float& lse = p.lse[(row * p.heads + head) * tokens + token];
    if (!(lse < kMaskingBias)) continue;
    const bool is_in_doubt = p.addend_count && lse != -Infinity();
    if (is_in_doubt && !IsMasked(p, own_row, own_head, token, lse)) continue;
    lse = -Infinity();
    ZeroChunks(p.out, (row * tokens + token) * p.heads + head, p.head_bytes, 0, 1);
  }
}

extern "C" __global__ void repack_lse(const RepackLse p) {
  for (int64_t i = FirstIndex(); i < p.batch * p.heads * p.tokens; i += GridSize()) {
    const int64_t token = i % p.tokens, head = i / p.tokens % p.heads, row = i / p.tokens / p.heads;
    float& strided = p.strided[row * p.batch_stride + head * p.head_stride + token];
    if (p.to_packed) {
      p.packed[i] = strided;
    } else {
      strided = p.packed[i];
    }
  }
}

extern "C" __global__ void accumulate_dbias(const AccumulateDBias p) {
  for (int64_t i = FirstIndex(); i < p.planes * p.width; i += GridSize()) {
    const uint16_t* column = p.part + i / p.width * p.depth * p.width + i % p.width;
    float sum = p.is_first ? 0 : p.total[i];
    for (int64_t level = 0; level < p.depth; ++level)
      sum += Widened(column[level * p.width], p.is_bfloat16);
    if (!p.is_last) {
      p.total[i] = sum;
    } else {
      p.result[i] = p.is_bfloat16 ? Pack<BFloat16>(sum, 0) : Pack<Float16>(sum, 0);
    }
  }
}

}  // namespace jax_fattn
