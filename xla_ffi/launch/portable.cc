// The grids of the portable kernels. A launch is one pass.
#include <algorithm>

#include "xla_ffi/launch/families.h"
#include "xla_ffi/runtime/arena.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn {

namespace portable {
namespace {

Pass PassOf(const Config& config) { return PassNamed(config.Text("PASS").data()); }

const char* KernelOf(const Config& config) {
  static const auto* const names = [] {
    auto* const all = new std::vector<std::string>;
    for (int i = 0; i < 2 * (kTDKeys + 1); ++i)
      all->push_back(std::string(i % 2 ? "hopper_" : "portable_") + NameOf(i / 2));
    return all;
  }();
  return (*names)[2 * PassOf(config) + config["USES_WGMMA"]].c_str();
}

Tiling TilingOf(const Config& config) {
  return {config["WARPS"],      config["SLABS"],       config["TILE"],   config["STAGES"],
          config["HEAD_STEPS"], config["VALUE_STEPS"], config["BLOCKS"], config["SLICES"]};
}

std::vector<Variant> Variants(const Problem& problem, int architecture) {
  const Pass pass = PassOf(problem.config);
  Variant variant{
      IsShort(pass) ? "xla_ffi/kernels/sm80/short/kernels.cu" : "xla_ffi/kernels/sm80/kernels.cu",
      PortableArchitecture(problem.config, architecture),
      problem.config,
      {KernelOf(problem.config)}};
  if (problem.config["IS_SPLIT"]) variant.kernels.push_back("portable_merge");
  if (pass == kBackward)
    variant.kernels.insert(variant.kernels.end(), {"portable_prepare", "portable_finish"});
  return {variant};
}

// Points `p` into the workspace of a split forward, and returns the size of that.
size_t LayOutWorkspace(const Shape& shape, int64_t splits, void* workspace, Params& p) {
  Arena arena(workspace);
  const int64_t slots = splits * shape.rows * shape.heads() * shape.q_len;
  p.split_out = arena.Take<float>(slots * shape.value_size);
  p.split_totals = arena.Take<Totals>(slots);
  return arena.bytes();
}

// Seats the units, and returns the count of tiles.
int64_t Seat(const Problem& problem, int tile, Params& p) {
  const int64_t vectors = problem.group * problem.q_len;
  Seating& seating = p.seating;
  for (seating.shift = 0; 1 << seating.shift < tile;) {
    if (tile == kChunkTokens && 1 << seating.shift >= std::max(vectors, problem.kv_len)) break;
    ++seating.shift;
  }
  seating.steps = Divisor::Of(CeilDiv<int64_t>(vectors, tile));
  const int matrices = p.dbias.data ? p.sharing.matrices / problem.group : p.rows * p.kv_heads;
  seating.matrices = Divisor::Of(matrices), seating.streams = matrices * problem.splits;
  seating.rounds = p.dbias.data ? CeilDiv<int>(p.sharing.members, problem.splits) : 1;
  return CeilDiv(seating.streams, std::max(tile >> seating.shift, 1));
}

// A block with few steps leaves some stages unused, and their room to other blocks. But a mask
// fills up the last cell with steps.
int StagesOf(const Params& p, Pass pass, const Tiling& tiling) {
  const int64_t steps =
      pass == kDBias
          ? int64_t{p.sharing.members} * (p.score.bias.lines > 1 ? 1 : p.held_tiles.value)
          : int64_t{p.passing_tiles.value} * (HoldsKeys(pass) ? p.group.value : 1);
  return p.mask.cells.data || tiling.slices > 1 ? tiling.stages : Clamp(steps, 1, tiling.stages);
}

// Where walks differ in length, the last heads have about two waves of blocks.
void OrderBlocks(const Problem& problem, Pass pass, const Tiling& tiling, Params& p) {
  const int64_t heads = problem.rows * (HoldsKeys(pass) ? problem.kv_heads : problem.heads());
  const int64_t wave = problem.multiprocessors * tiling.blocks;
  const int64_t wanted = CeilDiv<int64_t>(2 * wave, p.held_tiles.value * problem.splits);
  const bool is_even = (p.sees_all && !p.mask.cells.data) || p.goes_by_rows;
  p.last_heads = Divisor::Of(is_even ? 1 : Clamp(wanted, 1, heads));
  p.early_items = (heads - p.last_heads.value) * p.held_tiles.value;
}

void Launch(const Problem& problem, Stream stream, const Workspace& workspace) {
  const Pass pass = PassOf(problem.config);
  const Tiling tiling = TilingOf(problem.config);
  Params p = PortableParams(problem, pass, tiling.held(), tiling.tile);
  int64_t blocks = IsShort(pass) ? Seat(problem, tiling.tile, p) : PortableBlocks(p, pass);
  if (pass == kShortForward) blocks *= p.seating.steps.value;
  OrderBlocks(problem, pass, tiling, p);
  const bool merges = pass == kForward && problem.splits > 1;
  if (merges)
    LayOutWorkspace(problem, problem.splits, workspace.Take(PortableBytes(problem, problem.splits)),
                    p);
  ZeroSpareCopies(problem, stream), ZeroTermGradients(problem, stream);
  const Module kernels(Variants(problem, DeviceArchitecture())[0], stream);
  const int64_t chunks = p.rows * problem.heads() * CeilDiv(p.q_len, kChunkTokens);
  if (pass == kBackward) kernels.Launch("portable_prepare", chunks, kPrepareThreads, 0, &p);
  kernels.Launch(KernelOf(problem.config), blocks, {tiling.threads(pass), tiling.slices},
                 PortableSharedBytes(problem.config, StagesOf(p, pass, tiling)), &p);
  if (pass == kBackward) kernels.Launch("portable_finish", chunks, kFinishThreads, 0, &p);
  if (merges) {
    const int64_t queries = problem.rows * problem.heads() * problem.q_len;
    kernels.Launch("portable_merge", CeilDiv<int64_t>(queries, kMergeThreads / 32), kMergeThreads,
                   0, &p);
  }
  NoteLaunch(KernelOf(problem.config), problem);
}

std::vector<Variant> TangentVariants(const Problem& problem, int architecture) {
  const Config& config = problem.config;
  return {{"xla_ffi/kernels/sm80/tangents/kernels.cu",
           config["USES_WGMMA"] ? "sm_90a" : PortableArchitecture(config, architecture),
           config,
           {KernelOf(config)}}};
}

void LaunchTangents(const Problem& problem, Stream stream, const Workspace&) {
  const Pass pass = PassOf(problem.config);
  const Tiling tiling = TilingOf(problem.config);
  TangentParams p{PortableParams(problem, pass, tiling.held(), tiling.tile), problem.tangents};
  OrderBlocks(problem, pass, tiling, p);
  Module(TangentVariants(problem, DeviceArchitecture())[0], stream)
      .Launch(KernelOf(problem.config), PortableBlocks(p, pass), tiling.threads(pass),
              PortableSharedBytes(problem.config, StagesOf(p, pass, tiling)), &p);
  NoteLaunch(KernelOf(problem.config), problem);
}

}  // namespace
}  // namespace portable

using namespace portable;

const Family kPortable{false, Variants, Launch};
const Family kPortableTangents{false, TangentVariants, LaunchTangents};
const Family kHopperTangents{true, TangentVariants, LaunchTangents};

std::string PortableArchitecture(const Config& config, int device) {
  return config["PTX"] ? "compute_" + std::to_string(config["PTX"])
                       : "sm_" + std::to_string(device);
}

size_t PortableBytes(const Shape& shape, int64_t splits) {
  Params p;
  return LayOutWorkspace(shape, splits, nullptr, p);
}

int PortableSharedBytes(const Config& config, int stages) {
  const Moving moving{bool(config["MOVES_QUERY"]), bool(config["MOVES_KEY"]),
                      bool(config["MOVES_VALUE"]), bool(config["MOVES_DOUT"]),
                      bool(config["MOVES_BIAS"])};
  const Tiling tiling = TilingOf(config);
  const Memory memory =
      Memory::Of(PassOf(config), tiling,
                 {tiling.WidthOf(config["HEAD_SIZE"]), tiling.WidthOf(config["VALUE_SIZE"]),
                  config.BytesOf("ELEMENT"), config.BytesOf("BIAS"), bool(config["BIAS_HAS_LINES"]),
                  bool(config["HAS_KEPT_KEYS"]), bool(config["ASKS_MASK"]),
                  config.Text("ELEMENT") == "Float16", moving, bool(config["USES_WGMMA"])});
  return tiling.slices * (memory.fixed + stages * memory.stage);
}

Params PortableParams(const Problem& problem, Pass pass, int held, int tile) {
  RequireCountable(problem.rows *
                   std::max(problem.q_len * problem.heads(), problem.kv_len * problem.kv_heads));
  Params p{};
  p.sequences = problem.sequences, p.sees_all = p.sequences.HidesNothing();
  p.mask = problem.mask, p.ids = problem.ids;
  p.score = problem.score, p.dropout = problem.dropout, p.goes_by_rows = problem.GoesByRows();
  p.rows = problem.rows, p.kv_heads = problem.kv_heads, p.q_len = problem.q_len,
  p.kv_len = problem.kv_len;
  p.value_size = problem.value_size, p.by_q_len = Divisor::Of(p.q_len);
  p.group = Divisor::Of(problem.group), p.heads = Divisor::Of(problem.heads());
  p.held_tiles = Divisor::Of(CeilDiv(HoldsKeys(pass) ? p.kv_len : p.q_len, held));
  p.passing_tiles = Divisor::Of(CeilDiv(HoldsKeys(pass) ? p.q_len : p.kv_len, tile));
  p.splits = Divisor::Of(problem.splits);
  p.query = problem.query, p.key = problem.key, p.value = problem.value, p.sinks = problem.sinks;
  p.out = problem.out, p.lse = problem.lse, p.max_logits = problem.max_logits;
  p.dout = problem.dout, p.dlse = problem.dlse, p.remainders = problem.remainders;
  p.dquery = problem.dquery, p.dkey = problem.dkey, p.dvalue = problem.dvalue,
  p.scalars = problem.scalars, p.dquery_sum = problem.dquery_sum;
  p.dbias = problem.dbias, p.is_dbias_wide = problem.dbias_type == Type::kF32,
  p.sharing = problem.sharing;
  return p;
}

int PortableBlocks(const Params& p, Pass pass) {
  int64_t blocks = int64_t{p.held_tiles.value} * p.splits.value;
  if (pass == kDBias) {
    if (p.score.bias.lines == 1) blocks = p.splits.value;
    blocks *= int64_t{p.passing_tiles.value} * p.sharing.matrices;
  } else {
    blocks *= int64_t{p.rows} * (HoldsKeys(pass) ? p.kv_heads : p.heads.value);
  }
  RequireCountable(blocks / 2);
  return blocks;
}

void ZeroTermGradients(const Problem& problem, Stream stream) {
  for (int i = 0; i < ModParams::kMostTerms; ++i) {
    if (const size_t bytes = problem.mod_gradient_bytes[i])
      ZeroBytes(problem.score.mod_gradients[i].data, bytes, stream);
  }
}

// Of a shard's copies of one matrix of dbias, the kernels write only the first.
void ZeroSpareCopies(const Problem& problem, Stream stream) {
  const Matrices<char>& dbias = problem.dbias;
  if (dbias.count > problem.sharing.matrices)
    ZeroBytes(const_cast<char*>(dbias.data), int64_t{dbias.count} * dbias.lines * dbias.width,
              stream);
}

}  // namespace jax_fattn
