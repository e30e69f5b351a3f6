#include "xla_ffi/launch/backward.h"

#include <atomic>

#include "xla_ffi/launch/soft_cap.h"
#include "xla_ffi/launch/tensor_maps.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn::hopper {
namespace {

std::atomic<int64_t> calls_run = 0;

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

Params ParamsOf(const Call& call, void* workspace) {
  const Shape shape = call.shape();
  Params p{};
  p.sequences = call.sequences, p.ids = call.ids, p.mask = call.mask;
  p.has_dead_keys = call.sequences.MayHaveDeadTokens(kKeySide);
  p.tickets = call.tickets, p.terms = call.terms, p.dbias = call.dbias, p.scalars = call.scalars;
  p.goes_by_rows = GoesByRows(call.terms, call.rows, call.kv_heads * call.group);
  p.scale = call.scale, p.soft_cap = call.soft_cap;
  p.inner_scale = InnerScale(call.scale, call.soft_cap);
  p.workers = DeviceMultiprocessors();
  p.out = call.out, p.dout = call.dout;
  p.lse = call.lse, p.dlse = call.dlse, p.remainders = call.remainders;
  p.has_lse_by_token = call.has_lse_by_token;
  p.dquery = call.dquery, p.dkey = call.dkey, p.dvalue = call.dvalue;
  shape.LayOutWorkspace(workspace, shape.MostSlots(), p);
  PlaceChunks(shape.sizes, p);
  return p;
}

void Launch(const Call& call, const Module& kernels, void* workspace, Stream stream) {
  const Shape shape = call.shape();
  const Sizes sizes = shape.sizes;
  const Params p = ParamsOf(call, workspace);
  const auto of_queries = [&](char* data, int size) {
    return Vectors{data, p.rows, p.q_len, p.heads(), size}.ClippedMap(kQueryTile);
  };
  const auto of_keys = [&](char* data, int size) {
    return Vectors{data, p.rows, p.kv_len, p.kv_heads, size}.ClippedMap(sizes.key_tile());
  };
  const MainParams main{of_queries(call.query, sizes.head),
                        of_keys(call.key, sizes.head),
                        of_keys(call.value, sizes.value),
                        of_queries(call.dout, sizes.value),
                        BitsMap(p.mask.bits, sizes.key_tile()),
                        BiasMap(p.terms.bias),
                        p};
  const int64_t schedulers =
      shape.has_mask ? 0 : CeilDiv<int64_t>(shape.sequences(), kPassThreads / 32);

  if (shape.has_mask) FillQueues(p.mask, {{p.jobs, {}}, 1}, stream);
  kernels.Launch("hopper_backward_before", schedulers + p.pass_blocks, kPassThreads, 0, &p,
                 shape.has_mask ? Start::kEarly : Start::kInTurn);
  kernels.Launch("hopper_backward_main", p.workers, sizes.main_threads(), kMainSharedBytes, &main);
  kernels.Launch("hopper_backward_after", p.most_slots + p.pass_blocks, kPassThreads, 0, &p);
}

}  // namespace

void RunBackward(const Call& call, Stream stream, const Workspace& workspace) {
  const Module kernels(BackwardVariant(call.configuration), stream);
  void* memory = workspace.Take(call.shape().WorkspaceBytes());
  // The kernel writes only the tiles that it visits.
  if (call.dbias && (call.configuration.has_mask || !call.sequences.HidesNothing())) {
    const int64_t queries = call.rows * call.kv_heads * call.group * call.shape().q_len;
    ZeroBytes(call.dbias, queries * call.DBiasLineBytes(), stream);
  }
  for (const Call& launch : call.Launches()) Launch(launch, kernels, memory, stream);
  ++calls_run;
}

int64_t CallsRun() { return calls_run; }

}  // namespace jax_fattn::hopper
