#include "xla_ffi/hopper/backward.h"

#include <atomic>

#include "xla_ffi/runtime/driver.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn::hopper {
namespace {

std::atomic<int64_t> calls_run = 0;

// [rows, tokens, heads, features], read a panel of one head at a time.
TensorMap MapOf(const Call& call, void* data, int64_t tokens, int64_t heads, int tile) {
  const uint64_t size = call.configuration.head_size, vector_bytes = 2 * size;
  const cuuint64_t dims[] = {size, uint64_t(heads), uint64_t(tokens), uint64_t(call.rows)};
  const cuuint64_t strides[] = {vector_bytes, vector_bytes * heads, vector_bytes * heads * tokens};
  const cuuint32_t box[] = {kPanelWidth, 1, uint32_t(tile), 1}, steps[] = {1, 1, 1, 1};
  TensorMap map;
  static_assert(sizeof(map) == sizeof(CUtensorMap) && alignof(TensorMap) >= 64);
  CALL_DRIVER(cuTensorMapEncodeTiled, reinterpret_cast<CUtensorMap*>(&map),
              CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, data, dims, strides, box, steps,
              CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

Params ParamsOf(const Call& call, void* workspace) {
  const Shape shape = call.shape();
  Params p{};
  p.sequences = call.sequences, p.ids = call.ids;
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

void Launch(const Call& call, const Module& kernels, void* workspace) {
  const Shape shape = call.shape();
  const Params p = ParamsOf(call, workspace);
  const int64_t q_heads = call.kv_heads * call.group;
  const MainParams main{MapOf(call, call.query, p.q_len, q_heads, kQueryTile),
                        MapOf(call, call.key, p.kv_len, p.kv_heads, kKeyTile),
                        MapOf(call, call.value, p.kv_len, p.kv_heads, kKeyTile),
                        MapOf(call, call.dout, p.q_len, q_heads, kQueryTile), p};
  const int64_t pass_blocks = CeilDiv<int64_t>(call.rows * p.q_len, PassTokens(shape.head_size)) *
                              CeilDiv<int64_t>(q_heads, kPassHeads);
  const int64_t schedulers = CeilDiv<int64_t>(shape.sequences(), kPassThreads / 32);

  kernels.Launch("hopper_backward_before", schedulers + pass_blocks, kPassThreads, 0, &p);
  kernels.Launch("hopper_backward_main", p.workers, kMainThreads, kMainSharedBytes, &main);
  kernels.Launch("hopper_backward_after", p.most_partials + pass_blocks, kPassThreads, 0, &p);
}

}  // namespace

void RunBackward(const Call& call, Stream stream, const Workspace& workspace) {
  const Module kernels(BackwardVariant(call.configuration), stream);
  void* memory = workspace.Take(call.shape().WorkspaceBytes(), Capture(stream));
  for (const Call& part : call.Launches()) Launch(part, kernels, memory);
  ++calls_run;
}

int64_t CallsRun() { return calls_run; }

}  // namespace jax_fattn::hopper
