#include "xla_ffi/launch/eight_bits.h"

#include "xla_ffi/kernels/sm90/eight_bits/params.h"
#include "xla_ffi/launch/families.h"
#include "xla_ffi/launch/tensor_maps.h"
#include "xla_ffi/runtime/arena.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn {

namespace hopper::eight_bits {
namespace {

bool MakesIntegers(const Config& config) { return config["HAS_INT8_LOGITS"]; }
bool MakesValues(const Config& config) { return config["HAS_FP8_VALUES"]; }

Params LayOut(const Shape& shape, Arena& arena) {
  Params p{};
  p.rows = shape.rows, p.kv_heads = shape.kv_heads, p.group = shape.group;
  p.q_len = shape.q_len, p.kv_len = shape.kv_len;
  const int64_t lines = shape.rows * shape.kv_heads;
  if (MakesValues(shape.config))
    p.fp8_values = arena.Take<char>(lines * p.KeyBlocks() * kBlockKeys * shape.value_size);
  if (!MakesIntegers(shape.config)) return p;
  for (Side side : {kQuerySide, kKeySide})
    p.integers[side] = arena.Take<char>(p.Vectors(side) * shape.head_size);
  p.query_scales = arena.Take<QueryScale>(shape.rows * shape.heads() * p.QueryPitch());
  p.records = arena.Take<ScaleRecord>(lines * p.Records());
  const int64_t frames = shape.has_ids ? p.Vectors(kKeySide) : lines;
  p.frames = arena.Take<char>(frames * kFrameBytesPerFeature * shape.head_size);
  if (shape.has_ids) p.documents = arena.Take<Document>(shape.rows * p.Buckets());
  return p;
}

Params ParamsOf(const Problem& problem) {
  Arena arena(problem.eight_bits);
  Params p = LayOut(problem, arena);
  p.sequences = problem.sequences, p.ids = problem.ids, p.seen_keys = problem.seen_keys;
  p.query = problem.query, p.key = problem.key, p.value = problem.value;
  p.by_heads = Divisor::Of(problem.heads()), p.by_group = Divisor::Of(p.group);
  p.by_queries = Divisor::Of(p.q_len);
  return p;
}

// This map is for TmaLoadMatrix. Each pair is a whole size and that of a load.
TensorMap MatricesMap(const void* data, uint64_t matrices, std::pair<uint64_t, uint32_t> lines,
                      std::pair<uint64_t, uint32_t> bytes, bool is_swizzled = false) {
  const uint64_t dims[] = {bytes.first / 2, lines.first, matrices};
  const uint64_t strides[] = {bytes.first, bytes.first * lines.first};
  const uint32_t box[] = {bytes.second / 2, lines.second, 1};
  return MapOf(data, 3, dims, strides, box, is_swizzled);
}

}  // namespace

Variant VariantOf(const Config& config) {
  // Calls that differ in nothing else share these kernels.
  Variant variant{"xla_ffi/kernels/sm90/eight_bits/kernels.cu",
                  "sm_90a",
                  config.Only({"ELEMENT", "HEAD_SIZE", "VALUE_SIZE", "HAS_INT8_LOGITS"}),
                  {"hopper_eight_bits_values"}};
  if (!MakesIntegers(config)) return variant;
  for (const char* name :
       {"hopper_eight_bits_documents", "hopper_eight_bits_centres", "hopper_eight_bits_integers"})
    variant.kernels.push_back(name);
  return variant;
}

void MakeOperands(const Problem& problem, Stream stream) {
  RequireCountable(problem.rows * problem.kv_heads * problem.kv_len);
  const Params p = ParamsOf(problem);
  const Module kernels(VariantOf(problem.config), stream);
  const bool makes_integers = MakesIntegers(problem.config);
  if (p.documents) {
    ZeroBytes(p.documents, sizeof(Document) * p.rows * p.Buckets(), stream);
    kernels.Launch("hopper_eight_bits_documents", p.rows * p.CentreChunks(), kChunkKeys, 0, &p);
  }
  if (makes_integers)
    kernels.Launch("hopper_eight_bits_centres", p.rows * p.kv_heads * p.CentreChunks(),
                   kCentreThreads, 0, &p);
  if (p.fp8_values) {
    kernels.Launch("hopper_eight_bits_values", p.rows * p.kv_heads * p.KeyBlocks(),
                   problem.value_size, 0, &p, makes_integers ? Start::kEarly : Start::kInTurn);
  }
  if (!makes_integers) return;
  const int64_t blocks =
      p.rows * p.kv_heads * p.KeyBlocks() + CeilDiv<int64_t>(p.Vectors(kQuerySide), kBlockKeys);
  kernels.Launch("hopper_eight_bits_integers", blocks, kIntegerThreads, 0, &p);
}

void MapOperands(const Problem& problem, uint32_t keys, forward::MainParams& main) {
  const Params p = ParamsOf(problem);
  const VectorMaps maps{problem, forward::kUnitQueries, keys};
  const bool has_integers = MakesIntegers(problem.config);
  const uint64_t words = problem.head_size / 2, lines = problem.rows * problem.kv_heads;
  main.query = maps.OfQueries(has_integers ? p.integers[kQuerySide] : p.query, words);
  main.key = maps.OfKeys(has_integers ? p.integers[kKeySide] : p.key, words);
  if (has_integers) {
    constexpr int kScale = sizeof(QueryScale), kLines = ScaleRecord::kLines,
                  kLine = sizeof(ScaleRecord) / kLines;
    main.query_scales =
        MatricesMap(p.query_scales, lines * p.group, {1, 1},
                    {uint64_t{kScale} * p.QueryPitch(), kScale * forward::kUnitQueries});
    main.records = MatricesMap(p.records, lines,
                               {kLines * p.Records(), kLines * keys / kRecordKeys}, {kLine, kLine});
  }
  if (!p.fp8_values) return;
  main.value =
      MatricesMap(p.fp8_values, lines * p.KeyBlocks(), {problem.value_size, problem.value_size},
                  {kBlockKeys, kBlockKeys}, /*is_swizzled=*/true);
}

}  // namespace hopper::eight_bits

size_t EightBitBytes(const Shape& shape) {
  Arena arena(nullptr);
  hopper::eight_bits::LayOut(shape, arena);
  return arena.bytes();
}

}  // namespace jax_fattn
