// The Hopper backward's tensor maps and grids.
#include "xla_ffi/launch/backward_workspace.h"
#include "xla_ffi/launch/families.h"
#include "xla_ffi/launch/tensor_maps.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn {

namespace hopper::backward {
namespace {

Variant MainVariant(const Config& config) {
  return {"xla_ffi/kernels/sm90/backward/kernels.cu",
          "sm_90a",
          config,
          {"hopper_backward_before", "hopper_backward_main", "hopper_backward_after"}};
}

std::vector<Variant> Variants(const Problem& problem, int) {
  if (problem.config["OWNS_ROWS"] || (!problem.mask.cells.data && !problem.has_ids))
    return {MainVariant(problem.config)};
  return {MainVariant(problem.config), ScheduleVariant()};
}

// See query_sum.cuh. An odd count of tokens leaves the last without a pair.
void PlaceChunks(const Sizes& sizes, Params& p) {
  const int64_t place_bytes = 2 * sizes.head, token_bytes = p.heads() * place_bytes;
  const int64_t lines = place_bytes / kLineBytes;
  p.is_paired = place_bytes % kLineBytes == 0 && p.rows * p.q_len % 2 == 0;
  for (int chunk = 0; chunk < sizes.chunks_in_place(); ++chunk) {
    p.chunk_offsets[0][chunk] = p.is_paired
                                    ? chunk / lines * token_bytes + chunk % lines * kLineBytes
                                    : chunk * kChunkBytes;
    p.chunk_offsets[1][chunk] = p.chunk_offsets[0][chunk] + 8 * token_bytes;
  }
}

// A mask is never cut, and the bias is read from `first_head` on.
Problem RowsOf(Problem p, int64_t first, int64_t count) {
  const int64_t heads = first * p.heads(), queries = heads * p.q_len,
                keys = first * p.kv_len * p.kv_heads;
  const auto advance = [](int64_t by, auto*&... arrays) { ((arrays += arrays ? by : 0), ...); };
  p.rows = count, p.score.first_head = heads;
  advance(queries * 2 * p.head_size, p.query, p.dquery);
  advance(queries * 2 * p.value_size, p.out, p.dout);
  advance(keys * 2 * p.head_size, p.key, p.dkey);
  advance(keys * 2 * p.value_size, p.value, p.dvalue);
  advance(queries, p.lse, p.dlse, p.remainders.factor, p.remainders.lse, p.scalars);
  advance(queries * p.value_size, p.remainders.out);
  advance(queries * p.dbias.width, p.dbias.data);
  advance(heads, p.score.slopes, p.dropout.seeds);
  Sequences& all = p.sequences;
  for (RowValues* x :
       {&all.lengths[0], &all.lengths[1], &all.spans, &all.window, &p.ids, &p.score.scales})
    advance(first * x->stride, x->data);
  return p;
}

Params ParamsOf(const Problem& problem, const Sizes& sizes) {
  Params p{};
  p.sequences = problem.sequences, p.ids = problem.ids, p.mask = problem.mask;
  p.score = problem.score, p.dropout = problem.dropout, p.goes_by_rows = problem.GoesByRows();
  p.first_row = p.score.first_head / problem.heads();
  p.workers = DeviceMultiprocessors() / sizes.count(), p.tickets = problem.tickets;
  p.out = problem.out, p.dout = problem.dout, p.remainders = problem.remainders;
  p.lse = problem.lse, p.dlse = problem.dlse, p.has_lse_by_token = problem.has_lse_by_token;
  p.dquery = problem.dquery, p.dkey = problem.dkey, p.dvalue = problem.dvalue;
  p.dbias = const_cast<char*>(problem.dbias.data), p.scalars = problem.scalars;
  return p;
}

void LaunchRows(const Problem& problem, void* workspace, Stream stream) {
  const WorkspaceShape shape(problem);
  const Sizes sizes = shape.sizes;
  Params p = ParamsOf(problem, sizes);
  SpanParams runs{};
  shape.LayOutWorkspace(workspace, shape.MostSlots(), p, runs);
  PlaceChunks(sizes, p);
  if (shape.cuts_runs())
    p.sequences = CutIntoRuns(problem, runs, stream), p.is_mixed = runs.is_mixed;
  if (shape.owns_rows) p.workers = shape.Workers();
  const bool has_jobs = shape.has_mask && !shape.owns_rows;
  if (has_jobs) FillQueues(p.mask, {{p.jobs, {}}, 1}, p.workers, stream);
  p.has_dead_keys = p.sequences.MayHaveDeadTokens(kKeySide);

  const VectorMaps maps{problem, kQueryTile, uint32_t(sizes.key_tile())};
  const MainParams main{maps.query(),
                        maps.key(),
                        maps.value(),
                        maps.dout(),
                        BitsMap(p.mask.bits, sizes.key_tile()),
                        BiasMap(p.score.bias),
                        p};
  const int64_t schedulers = shape.has_mask || shape.owns_rows
                                 ? 0
                                 : CeilDiv<int64_t>(shape.sequences(), kPassThreads / 32);
  const Module kernels(MainVariant(problem.config), stream);
  kernels.Launch("hopper_backward_before", schedulers + p.pass_blocks, kPassThreads, 0, &p,
                 has_jobs ? Start::kEarly : Start::kInTurn);
  kernels.Launch("hopper_backward_main", p.workers * sizes.count(), sizes.main_threads(),
                 kMainSharedBytes, &main);
  const int last_blocks = p.most_slots + !shape.leaves_dquery * p.pass_blocks;
  if (!shape.owns_rows && last_blocks)
    kernels.Launch("hopper_backward_after", last_blocks, kPassThreads, 0, &p);
  NoteLaunch("hopper_backward", problem);
}

void Launch(const Problem& problem, Stream stream, const Workspace& workspace) {
  const WorkspaceShape shape(problem);
  const int64_t most = shape.RowsPerLaunch();
  if (most == 0) throw std::invalid_argument("the backward's queue has no room for one row");
  void* memory = workspace.Take(shape.WorkspaceBytes());
  const Matrices<char>& dbias = problem.dbias;
  // The kernel writes only the tiles that it visits.
  if (dbias.data && (shape.has_mask || shape.has_ids || !problem.sequences.HidesNothing()))
    ZeroBytes(const_cast<char*>(dbias.data), int64_t{dbias.count} * dbias.lines * dbias.width,
              stream);
  ZeroTermGradients(problem, stream);
  for (int64_t first = 0; first < problem.rows; first += most)
    LaunchRows(RowsOf(problem, first, std::min(most, problem.rows - first)), memory, stream);
}

}  // namespace
}  // namespace hopper::backward

const Family kHopperBackward{true, hopper::backward::Variants, hopper::backward::Launch};

}  // namespace jax_fattn
