#include "xla_ffi/hopper/backward.h"

#include <atomic>

#include "xla_ffi/hopper/tensor_maps.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn::hopper {
namespace {

std::atomic<int64_t> calls_run = 0;

Params ParamsOf(const Call& call, void* workspace) {
  const Shape shape = call.shape();
  Params p{};
  p.sequences = call.sequences, p.ids = call.ids, p.mask = call.mask;
  p.has_dead_keys = call.sequences.MayHaveDeadTokens(kKeySide);
  p.rows = call.rows, p.kv_heads = call.kv_heads, p.group = call.group;
  p.q_len = shape.q_len, p.kv_len = shape.kv_len;
  p.scale = call.scale;
  p.workers = DeviceMultiprocessors();
  p.out = call.out, p.dout = call.dout;
  p.residual = call.residual, p.dresidual = call.dresidual;
  p.has_residual_by_token = call.has_residual_by_token;
  p.dquery = call.dquery, p.dkey = call.dkey, p.dvalue = call.dvalue;
  shape.LayOutWorkspace(workspace, p);
  return p;
}

void Launch(const Call& call, const Module& kernels, void* workspace, Stream stream) {
  const Shape shape = call.shape();
  const Params p = ParamsOf(call, workspace);
  const int64_t q_heads = call.kv_heads * call.group;
  const auto of_queries = [&](char* data) {
    return Vectors{data, call.rows, p.q_len, q_heads, shape.head_size}.Map(kQueryTile);
  };
  const auto of_keys = [&](char* data) {
    return Vectors{data, call.rows, p.kv_len, p.kv_heads, shape.head_size}.Map(kKeyTile);
  };
  const MainParams main{of_queries(call.query),
                        of_keys(call.key),
                        of_keys(call.value),
                        of_queries(call.dout),
                        BitsMap(p.mask.bits, kKeyTile),
                        p};
  const int64_t pass_blocks = CeilDiv<int64_t>(call.rows * p.q_len, PassTokens(shape.head_size)) *
                              CeilDiv<int64_t>(q_heads, kPassHeads);
  const int64_t schedulers =
      shape.has_mask ? 0 : CeilDiv<int64_t>(shape.sequences(), kPassThreads / 32);

  if (shape.has_mask) FillQueues(p.mask, {{p.jobs, {}}, 1}, stream);
  kernels.Launch("hopper_backward_before", schedulers + pass_blocks, kPassThreads, 0, &p,
                 shape.has_mask ? Start::kEarly : Start::kInTurn);
  kernels.Launch("hopper_backward_main", p.workers, kMainThreads, kMainSharedBytes, &main);
  kernels.Launch("hopper_backward_after", p.most_partials + pass_blocks, kPassThreads, 0, &p);
}

}  // namespace

void RunBackward(const Call& call, Stream stream, const Workspace& workspace) {
  const Module kernels(BackwardVariant(call.configuration), stream);
  void* memory = workspace.Take(call.shape().WorkspaceBytes(), Capture(stream));
  for (const Call& part : call.Launches()) Launch(part, kernels, memory, stream);
  ++calls_run;
}

int64_t CallsRun() { return calls_run; }

}  // namespace jax_fattn::hopper
