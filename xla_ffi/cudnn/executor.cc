#include "xla_ffi/cudnn/executor.h"

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "xla_ffi/cudnn/faults.h"
#include "xla_ffi/cudnn/slicing.h"
#include "xla_ffi/kernels/around_cudnn/params.h"
#include "xla_ffi/runtime/arena.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn::cudnn {
namespace {

constexpr size_t kPlansForEachDevice = 512;

struct Step {
  Slice slice;
  const Plan* plan;
  bool repacks_lse = false;
  bool accumulates_dbias = false, is_first_part = true, is_last_part = true;
};

// One step's share of the scratch memory. Steps run in turn, so they all use the same bytes.
struct Scratch : Arena {
  Scratch(const Step& step, void* memory) : Arena(memory) {
    const Problem& p = step.plan->problem();
    if (step.accumulates_dbias) {
      // This comes first, so that it stays in place from one part to the next.
      const int64_t elements = DBiasPlanes(p) * p.q_len * p.kv_len;
      dbias_total = Take<float>(step.is_first_part && step.is_last_part ? 0 : elements);
      dbias_part = Take<uint16_t>(elements);
    }
    scalars = Take<LaunchScalars>(1);
    for (auto& side : lengths) side = Take<int32_t>(p.batch);
    for (auto& tensor : offsets) tensor = Take<int64_t>(p.is_ragged() ? p.batch + 1 : 0);
    lse = Take<float>(step.repacks_lse ? p.batch * p.q_heads * p.q_len : 0);
    cudnn = Take<char>(step.plan->workspace_bytes());
  }

  float* dbias_total = nullptr;
  uint16_t* dbias_part = nullptr;
  LaunchScalars* scalars;
  int32_t* lengths[2];
  int64_t* offsets[kRaggedTensors];
  float* lse;
  char* cudnn;
};

class Executor {
 public:
  // `current` follows the problem in hand, for error messages.
  Executor(const Call& call, Stream stream, Problem& current)
      : call_(call),
        stream_(stream),
        device_(CurrentDevice()),
        handle_(device_, LockedHandle::kLaunching),
        kernels_(KernelsAroundCudnn(DeviceArchitecture()), stream),
        current_(current) {
    handle_.SetStream(stream);
  }

  void Run(const Workspace& workspace) {
    const std::vector<Step> steps = PlanSteps();
    size_t bytes = 0;
    for (const Step& step : steps) {
      // An error names the step that needs the most.
      if (const size_t own = Scratch(step, nullptr).bytes(); own >= bytes) {
        bytes = own, current_ = step.plan->problem();
      }
    }
    void* memory = Allocate(bytes, workspace);
    if (call_.dbias.has_spare_copies) ZeroBytes(call_.dbias.data, call_.dbias.bytes, stream_);
    for (const Step& step : steps) RunStep(step, Scratch(step, memory));
    ClearAfterwards();
  }

 private:
  template <typename Params>
  void Launch(const Params& params, int64_t threads) const {
    // Every kernel strides over its work, so the grid only has to fill the GPU.
    constexpr int64_t kMaxBlocks = 4096;
    const int64_t blocks = Clamp(CeilDiv<int64_t>(threads, kBlockSize), 1, kMaxBlocks);
    kernels_.Launch(Params::kName, blocks, kBlockSize, 0, &params);
  }

  std::vector<Step> PlanSteps() {
    const std::vector<Slice> slices = SliceCall(call_);
    std::vector<Step> steps(slices.size());
    for (size_t i = 0; i < slices.size(); ++i) {
      Step& step = steps[i];
      const Slice& slice = step.slice = slices[i];
      step.plan = &Plans().Launching(current_ = ProblemOf(call_, slice, device_));
      const bool is_packed =
          !slice.is_swapped && (slice.rows.count == 1 || slice.kv_heads.count == call_.kv_heads);
      step.repacks_lse =
          call_.lse && !call_.is_ragged() && !(is_packed && LseOffset(slice) % 4 == 0);
      if (!call_.dbias.data) continue;
      step.is_first_part = i == 0 || slices[i - 1].dbias_offset != slice.dbias_offset;
      step.is_last_part =
          i + 1 == slices.size() || slices[i + 1].dbias_offset != slice.dbias_offset;
      step.accumulates_dbias =
          !step.is_first_part || !step.is_last_part || !call_.dbias.token_stride;
    }
    return steps;
  }

  void* Allocate(size_t bytes, const Workspace& workspace) {
    if (current_.deterministic) {
      return workspace.Take(bytes, "Most of it is for reproducible=True: turn that off");
    }
    if (!current_.has_dbias) return workspace.Take(bytes);
    return workspace.Take(bytes, "Most of it is for the gradient of bias: use stop_gradient on it");
  }

  int64_t LseOffset(const Slice& slice) const {
    const int64_t tokens = call_.problem.q_len;
    return slice.rows.first * call_.q_heads() * tokens +
           slice.kv_heads.first * call_.group * (call_.is_ragged() ? 1 : tokens);
  }

  void RunStep(const Step& step, const Scratch& scratch) {
    const Problem& p = current_ = step.plan->problem();
    Pointers pointers = OperandPointers(step.slice);
    if (p.has_lengths || p.dropout_rate > 0 || IsFp8(p.type)) Prepare(step, scratch, pointers);

    RepackLse repack{static_cast<float*>(pointers[kStats]),
                     scratch.lse,
                     p.batch,
                     p.q_heads,
                     p.q_len,
                     call_.q_heads() * p.q_len,
                     p.q_len,
                     /*to_packed=*/p.is_backward != 0};
    if (step.slice.is_swapped) std::swap(repack.batch_stride, repack.head_stride);
    const int64_t lses = p.batch * p.q_heads * p.q_len;
    if (step.repacks_lse) pointers[kStats] = scratch.lse;
    auto* dbias = static_cast<uint16_t*>(pointers[kDBias]);
    if (step.accumulates_dbias) pointers[kDBias] = scratch.dbias_part;

    if (step.repacks_lse && p.is_backward) Launch(repack, lses);
    step.plan->Execute(handle_.get(), pointers, scratch.cudnn);
    if (step.repacks_lse && !p.is_backward) Launch(repack, lses);
    if (!p.is_backward && call_.lse && call_.addends[0].data)
      Launch(MaskedRows(step.slice, pointers), lses);

    if (step.accumulates_dbias) {
      const int64_t depth = call_.dbias.token_stride ? 1 : p.q_len;
      const int64_t planes = DBiasPlanes(p), width = p.q_len / depth * p.kv_len;
      Launch(AccumulateDBias{scratch.dbias_part, scratch.dbias_total, dbias, planes, depth, width,
                             step.is_first_part, step.is_last_part, p.type == Type::kBF16},
             planes * width);
    }
  }

  Pointers OperandPointers(const Slice& slice) const {
    const Problem& p = call_.problem;
    const int64_t row = slice.rows.first, kv_head = slice.kv_heads.first;
    const int64_t q_head = kv_head * call_.group;
    const int64_t q_vectors = row * p.q_len * call_.q_heads() + q_head;
    const int64_t kv_vectors = (p.is_paged() ? 0 : row * p.kv_len * call_.kv_heads) + kv_head;
    Pointers pointers{};
    const auto set = [&](int64_t port, const void* data, int64_t bytes) {
      if (data) pointers[port] = const_cast<char*>(static_cast<const char*>(data)) + bytes;
    };
    const int64_t qk_bytes = p.qk_dim * ByteWidth(p.type), v_bytes = p.v_dim * ByteWidth(p.type);
    set(kQuery, call_.query, q_vectors * qk_bytes);
    set(kDQuery, call_.dquery, q_vectors * qk_bytes);
    set(kOut, call_.out, q_vectors * v_bytes);
    set(kDOut, call_.dout, q_vectors * v_bytes);
    set(kKey, call_.key, kv_vectors * qk_bytes);
    set(kDKey, call_.dkey, kv_vectors * qk_bytes);
    set(kValue, call_.value, kv_vectors * v_bytes);
    set(kDValue, call_.dvalue, kv_vectors * v_bytes);
    set(kStats, call_.lse, LseOffset(slice) * 4);
    set(kDBias, call_.dbias.data, slice.dbias_offset * ByteWidth(p.type));
    for (int i = 0; i < kMaxAddends && call_.addends[i].data; ++i) {
      const LogitsOperand& addend = call_.addends[i];
      set(kAddend + i, addend.data, SliceOffset(call_, addend, slice) * ByteWidth(addend.type));
    }
    set(kKeyIds, call_.ids.data, row * call_.ids.stride * 4);
    set(kQueryIds, call_.ids.data, (row * call_.ids.stride + p.kv_len) * 4);
    set(kKeyPageTable, call_.page_table.data, row * call_.page_table.stride * 4);
    pointers[kValuePageTable] = pointers[kKeyPageTable];
    return pointers;
  }

  // Fills the scratch with what cuDNN reads from device memory, and points cuDNN at it.
  void Prepare(const Step& step, const Scratch& scratch, Pointers& pointers) const {
    const Problem& p = step.plan->problem();
    const Slice& slice = step.slice;
    PrepareLaunch params{};
    params.sequences = call_.sequences;
    params.first_row = slice.rows.first;
    params.first_sequence = slice.sequences.first;
    params.count = p.batch;
    for (int side = 0; side < 2; ++side) {
      pointers[kQLengths + side] = params.lengths[side] = scratch.lengths[side];
    }
    const Strides* strides[kRaggedTensors] = {&p.query, &p.key, &p.value, &p.out, &p.stats};
    for (int tensor = 0; tensor < kRaggedTensors; ++tensor) {
      pointers[kQueryOffsets + tensor] = params.offsets[tensor] = scratch.offsets[tensor];
      params.token_strides[tensor] = strides[tensor]->token;
    }
    if (const RowValues& seeds = call_.seeds; seeds.data) {
      params.seed = reinterpret_cast<const uint32_t*>(seeds.data) +
                    slice.rows.first * seeds.stride + slice.kv_heads.first * call_.group * 2;
    }
    if (const RowValues& descale = call_.descale; descale.data) {
      params.descale =
          reinterpret_cast<const float*>(descale.data) + slice.rows.first * descale.stride;
    }
    LaunchScalars* scalars = params.scalars = scratch.scalars;
    pointers[kSeed] = scalars->seed;
    pointers[kSeedOffset] = &scalars->seed_offset;
    for (int i = 0; i < 3; ++i) pointers[kDescaleQuery + i] = &scalars->descale[i];
    pointers[kDescaleProbs] = &scalars->descale_probs;
    pointers[kScaleProbs] = &scalars->scale_probs;
    pointers[kScaleOut] = &scalars->scale_out;
    pointers[kAmaxProbs] = &scalars->amax_probs;
    pointers[kAmaxOut] = &scalars->amax_out;
    if (ClearsBeforehand()) params.clear = DeadTokens();
    Launch(params, p.batch * kLanesPerToken);
  }

  // When decoding a launch is worth saving, and the only dead query is that of an empty row.
  bool ClearsBeforehand() const {
    const Problem& p = call_.problem;
    return !p.is_backward && p.q_len == 1 && !call_.lse && !call_.is_ragged() &&
           call_.sequences.lengths[kKeySide].data;
  }

  ClearDeadTokens DeadTokens() const {
    const Problem& p = call_.problem;
    const int64_t heads = call_.q_heads(), width = ByteWidth(p.type);
    ClearDeadTokens params{};
    params.sequences = call_.sequences;
    params.rows = call_.rows;
    params.skips_padding = call_.trusts_padding;
    const auto add = [&](char* data, int64_t elements, Side side) {
      if (!call_.sequences.MayHaveDeadTokens(side)) return;
      params.targets[params.target_count++] = {data, elements * width, side};
    };
    if (p.is_backward) {
      add(call_.dquery, heads * p.qk_dim, kQuerySide);
      add(call_.dkey, call_.kv_heads * p.qk_dim, kKeySide);
      add(call_.dvalue, call_.kv_heads * p.v_dim, kKeySide);
    } else {
      add(call_.out, heads * p.v_dim, kQuerySide);
      params.lse = call_.lse;
      params.heads = heads;
      params.lse_head_stride = call_.is_ragged() ? 1 : p.q_len;
      params.lse_token_stride = call_.is_ragged() ? heads : 1;
    }
    return params;
  }

  void ClearAfterwards() const {
    const Problem& p = call_.problem;
    if (const ClearDeadTokens params = DeadTokens(); params.target_count && !ClearsBeforehand()) {
      const int64_t tokens = p.is_backward ? std::max(p.q_len, p.kv_len) : p.q_len;
      Launch(params, call_.rows * tokens * kLanesPerToken);
    }
  }

  ClearMaskedRows MaskedRows(const Slice& slice, const Pointers& pointers) const {
    const Problem& p = call_.problem;
    ClearMaskedRows params{};
    params.lse = call_.lse, params.out = call_.out;
    params.heads = call_.q_heads(), params.head_bytes = p.v_dim * ByteWidth(p.type);
    params.first_row = slice.rows.first, params.rows = slice.rows.count;
    params.first_head = slice.kv_heads.first * call_.group;
    params.own_heads = slice.kv_heads.count * call_.group;
    params.sequences = call_.sequences, params.ids = call_.ids;
    params.is_bfloat16 = p.type == Type::kBF16;
    for (int i = 0; call_.masks_by_bias_alone && i < kMaxAddends && call_.addends[i].data; ++i) {
      const LogitsOperand& addend = call_.addends[i];
      params.addends[params.addend_count++] = {pointers[kAddend + i], call_.RowOffset(addend, 1),
                                               addend.head_stride, addend.token_stride,
                                               addend.type == Type::kF32};
    }
    return params;
  }

  const Call& call_;
  const Stream stream_;
  const int device_;
  const LockedHandle handle_;
  const Module kernels_;
  Problem& current_;
};

// `work` keeps its argument at the problem in hand, which a failure then names.
template <typename Work>
void NamingTheProblem(const Work& work) {
  Problem current;
  try {
    work(current);
  } catch (const std::exception& error) {
    if (current.type == Type::kNone) throw;
    throw std::runtime_error("cannot run [" + Describe(current) + "]: " + error.what());
  }
}

}  // namespace

PlanCache<Plan>& Plans() {
  // Never destroyed: CUDA may be gone at exit.
  static auto* const cache = new PlanCache<Plan>(kPlansForEachDevice);
  return *cache;
}

Variant KernelsAroundCudnn(int architecture) {
  return {"xla_ffi/kernels/around_cudnn/kernels.cu",
          "sm_" + std::to_string(architecture),
          {},
          {PrepareLaunch::kName, ClearDeadTokens::kName, ClearMaskedRows::kName, RepackLse::kName,
           AccumulateDBias::kName}};
}

HeldPlans Load(const Call& call) {
  const int device = CurrentDevice();
  HeldPlans plans;
  NamingTheProblem([&](Problem& current) {
    for (const Slice& slice : SliceCall(call)) {
      current = ProblemOf(call, slice, device);
      plans.insert(Plans().Get(current, [&] {
        RefuseKnownFaults(current, DeviceArchitecture(), CudnnVersion());
        static_cast<void>(LockedHandle(device, LockedHandle::kLaunching));  // Makes it.
        return std::make_unique<Plan>(current, LockedHandle(device, LockedHandle::kPlanning).get());
      }));
    }
  });
  return plans;
}

void Run(const Call& call, Stream stream, const Workspace& workspace) {
  NamingTheProblem([&](Problem& current) { Executor(call, stream, current).Run(workspace); });
}

}  // namespace jax_fattn::cudnn
