#include "xla_ffi/hopper/backward.h"

#include <atomic>
#include <map>
#include <mutex>
#include <string>
#include <tuple>

#include "hopper_image.inc"
#include "xla_ffi/driver.h"
#include "xla_ffi/hopper/shape.h"

namespace jax_fattn::hopper {
namespace {

std::atomic<int64_t> calls_run = 0;

int DeviceAttribute(CUdevice_attribute attribute) {
  int value;
  CALL_DRIVER(cuDeviceGetAttribute, &value, attribute, CurrentDevice());
  return value;
}

struct Kernels {
  CUkernel before, main, after;
};

Kernels KernelsFor(const Problem& p) {
  static std::mutex mutex;
  static std::map<std::tuple<int, Type, int64_t>, Kernels> found;
  const int device = CurrentDevice();
  std::lock_guard<std::mutex> lock(mutex);
  if (auto known = found.find({device, p.type, p.qk_dim}); known != found.end())
    return known->second;

  static const CUlibrary library = LoadImage(kHopperImage);
  const auto find = [&](const std::string& stage) {
    return FindKernel(library,
                      "hopper_" + stage + "_" + Name(p.type) + "_" + std::to_string(p.qk_dim));
  };
  const Kernels kernels{find("before"), find("main"), find("after")};
  CALL_DRIVER(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
              kMainSharedBytes, kernels.main, device);
  return found[{device, p.type, p.qk_dim}] = kernels;
}

// [rows, tokens, heads, features], read a panel of one head at a time.
TensorMap MapOf(const Call& call, void* data, int64_t tokens, int64_t heads, int tile) {
  const uint64_t size = call.problem.qk_dim, vector_bytes = 2 * size;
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

Shape ShapeOf(const Call& call) {
  const Problem& p = call.problem;
  const RowValues* lengths = call.sequences.lengths;
  return {call.rows,
          p.q_len,
          p.kv_len,
          call.kv_heads,
          call.group,
          p.qk_dim,
          call.is_ragged() ? call.sequences.per_row : 0,
          lengths[kQuerySide].data || lengths[kKeySide].data,
          call.ids.data != nullptr};
}

Params ParamsOf(const Call& call, void* workspace) {
  const Problem& problem = call.problem;
  Params p{};
  p.sequences = call.sequences, p.ids = call.ids;
  p.has_dead_keys = call.sequences.MayHaveDeadTokens(kKeySide);
  p.rows = call.rows, p.kv_heads = call.kv_heads, p.group = call.group;
  p.q_len = problem.q_len, p.kv_len = problem.kv_len;
  p.scale = problem.scale;
  p.workers = DeviceAttribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  p.out = call.out, p.dout = call.dout, p.residual = call.residual;
  p.dquery = call.dquery, p.dkey = call.dkey, p.dvalue = call.dvalue;
  ShapeOf(call).LayOutWorkspace(workspace, p);
  return p;
}

}  // namespace

bool CanRun(const Call& call) {
  const Problem& p = call.problem;
  const bool is_plain =
      !call.addends[0].data && p.soft_cap == 0 && p.dropout_rate == 0 && !p.deterministic;
  return p.is_backward && is_plain && (p.type == Type::kF16 || p.type == Type::kBF16) &&
         p.qk_dim == p.v_dim && ShapeOf(call).Fits() &&
         DeviceAttribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) == 9;
}

size_t WorkspaceBytes(const Call& call) { return ShapeOf(call).WorkspaceBytes(); }

void Run(const Call& call, void* workspace, Stream stream) {
  const Params p = ParamsOf(call, workspace);
  const MainParams main{MapOf(call, call.query, p.q_len, call.q_heads(), kQueryTile),
                        MapOf(call, call.key, p.kv_len, p.kv_heads, kKeyTile),
                        MapOf(call, call.value, p.kv_len, p.kv_heads, kKeyTile),
                        MapOf(call, call.dout, p.q_len, call.q_heads(), kQueryTile), p};
  const int64_t pass_blocks =
      CeilDiv<int64_t>(call.rows * p.q_len, PassTokens(call.problem.qk_dim)) *
      CeilDiv<int64_t>(call.q_heads(), kPassHeads);
  const int64_t schedulers = CeilDiv<int64_t>(ShapeOf(call).sequences(), kPassThreads / 32);

  const Kernels kernels = KernelsFor(call.problem);
  LaunchGrid(kernels.before, schedulers + pass_blocks, kPassThreads, 0, &p, stream);
  LaunchGrid(kernels.main, p.workers, kMainThreads, kMainSharedBytes, &main, stream);
  LaunchGrid(kernels.after, p.most_partials + pass_blocks, kPassThreads, 0, &p, stream);
  ++calls_run;
}

int64_t CallsRun() { return calls_run; }

}  // namespace jax_fattn::hopper
