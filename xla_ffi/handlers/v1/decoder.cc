#include "xla_ffi/handlers/v1/decoder.h"

#include "xla_ffi/launch/backward_workspace.h"

namespace jax_fattn::v1 {
namespace {

using cudnn::Call;
using cudnn::LogitsOperand;

// [*batch, kv_heads, group, queries, keys]. Bit `a` of `shared` marks leading axis `a` as shared.
LogitsOperand DecodeLogits(const ffi::AnyBuffer& buffer, int64_t shared, const Call& call) {
  const auto dims = buffer.dimensions();
  const size_t head_axis = call.batch_dims.size();
  Require(dims.size() == head_axis + 4 && FromEnd(buffer, 1) == call.problem.kv_len,
          "a bias does not match the keys");
  LogitsOperand operand;
  operand.data = Bytes(buffer);
  operand.type = TypeOf(buffer);
  operand.bytes = buffer.size_bytes();
  operand.token_stride = FromEnd(buffer, 2) == call.problem.q_len ? call.problem.kv_len : 0;
  const int64_t plane = FromEnd(buffer, 2) * FromEnd(buffer, 1);
  operand.head_stride = shared >> head_axis & 1 ? 0 : plane;
  operand.batch_strides.resize(head_axis);
  int64_t stride = plane * FromEnd(buffer, 3);
  for (size_t axis = head_axis + 1; axis-- > 0; stride *= dims[axis]) {
    const bool is_shared = shared >> axis & 1;
    const int64_t full = axis == head_axis ? call.kv_heads : call.batch_dims[axis];
    Require(is_shared || dims[axis] == full, "a bias does not match the queries");
    operand.has_spare_copies |= is_shared && dims[axis] > 1;
    if (axis < head_axis) operand.batch_strides[axis] = is_shared ? 0 : stride;
  }
  return operand;
}

void DecodeOptions(const Frame& frame, Call& call) {
  cudnn::Problem& p = call.problem;
  p.scale = frame.Attribute<double>("scale");
  p.soft_cap = frame.Attribute<double>("soft_cap");
  p.dropout_rate = frame.Attribute<double>("dropout_rate");
  DecodeBand(frame, cudnn::kUnbounded, call.sequences);
  p.left = frame.Attribute<int64_t>("left"), p.right = frame.Attribute<int64_t>("right");
  p.bottom_right = call.sequences.bottom_right;
  p.deterministic = frame.Attribute<bool>("reproducible");
  call.mask_padding = frame.Attribute<bool>("mask_padding");
  call.trusts_padding = frame.Attribute<bool>("trusts_padding");
  call.mapped_dims = frame.Attribute<int64_t>("mapped_dims");
  const auto block = frame.Attribute<ffi::Span<const int64_t>>("launch_block");
  Require(block.size() == 2, "launch_block is not a pair");
  call.block_rows = block[0], call.block_heads = block[1];
}

void DecodeShapes(Target target, const ffi::AnyBuffer& query, const ffi::AnyBuffer& key,
                  const ffi::AnyBuffer& value, Call& call) {
  cudnn::Problem& p = call.problem;
  const auto dims = query.dimensions();
  p.type = TypeOf(query);
  p.qk_dim = FromEnd(query, 1);
  p.v_dim = FromEnd(value, 1);
  p.q_len = FromEnd(query, 2);
  p.kv_len = FromEnd(key, 2);
  call.group = FromEnd(query, 3);
  if (target == Target::kPaged) {
    // Heads lead: they are the only axis that the queries and the pool have in common.
    call.kv_heads = FromEnd(query, 5);
    call.batch_dims = {FromEnd(query, 4)};
    p.pages = FromEnd(key, 3);
    p.page_size = FromEnd(key, 2);
  } else {
    call.kv_heads = FromEnd(query, 4);
    call.batch_dims.assign(dims.begin(), dims.end() - 4);
  }
  call.rows = 1;
  for (int64_t size : call.batch_dims) call.rows *= size;
  Require(query.element_count() > 0 && value.element_count() > 0, "an operand is empty");
}

void DecodeOptional(std::string_view name, const ffi::AnyBuffer& buffer, Call& call) {
  if (DecodeExtents(name, buffer, call.rows, call.sequences)) return;
  if (name == "ids") {
    call.ids = PerRow(buffer, call.rows);
  } else if (name == "seeds") {
    call.seeds = PerRow(buffer, call.rows);
  } else if (name == "descale") {
    call.descale = PerRow(buffer, call.rows);
  } else if (name == "page_table") {
    call.page_table = PerRow(buffer, call.rows);
    call.problem.kv_len = FromEnd(buffer, 1) * call.problem.page_size;
  } else {
    Require(false, "unknown operand " + std::string(name) + "; upgrade jax_fattn");
  }
}

}  // namespace

Call Decode(Target target, const Frame& frame) {
  size_t position = 0;
  const auto next = [&] { return frame.Operand(position++); };

  Call call;
  DecodeOptions(frame, call);
  const auto query = next(), key = next(), value = next();
  DecodeShapes(target, query, key, value, call);
  call.query = Bytes(query), call.key = Bytes(key), call.value = Bytes(value);
  if (target == Target::kBackward) {
    call.problem.is_backward = true;
    call.out = Bytes(next());
    call.lse = reinterpret_cast<float*>(Bytes(next()));
    call.dout = Bytes(next());
    call.dquery = Bytes(frame.Result(0)), call.dkey = Bytes(frame.Result(1)),
    call.dvalue = Bytes(frame.Result(2));
  } else {
    call.out = Bytes(frame.Result(0));
    call.masks_by_bias_alone = target == Target::kForwardV2;
    if (frame.results.size() > 1) call.lse = reinterpret_cast<float*>(Bytes(frame.Result(1)));
  }

  const auto shared = frame.Attribute<ffi::Span<const int64_t>>("shared_axes");
  size_t addends = 0;
  frame.ForNamedOperands(position, [&](std::string_view name, const ffi::AnyBuffer& buffer) {
    if (name != "bias") return DecodeOptional(name, buffer, call);
    Require(addends < shared.size() && addends < cudnn::kMaxAddends, "too many biases");
    call.addends[addends] = DecodeLogits(buffer, shared[addends], call);
    ++addends;
  });
  if (target == Target::kBackward && frame.results.size() > 3) {
    Require(call.addends[0].data, "dbias without a bias");
    call.dbias = DecodeLogits(frame.Result(3), shared[0], call);
  }
  Require(!call.is_ragged() || !call.ids.data, "spans beside ids");
  call.sequences.tokens[kQuerySide] = call.problem.q_len;
  call.sequences.tokens[kKeySide] = call.problem.kv_len;
  return call;
}

std::optional<Problem> ForHopper(const Call& call, const Frame& frame) {
  const cudnn::Problem& p = call.problem;
  const bool is_plain =
      !call.addends[0].data && p.soft_cap == 0 && p.dropout_rate == 0 && !p.deterministic;
  if (!p.is_backward || !is_plain || !frame.Attribute<bool>("prefers_hopper")) return std::nullopt;
  const auto fits = [](int64_t size) { return size <= 256 && size % 8 == 0; };
  if (ByteWidth(p.type) != 2 || !fits(p.qk_dim) || !fits(p.v_dim) || call.ids.data)
    return std::nullopt;
  Problem own;
  own.config.text = std::string("#define ELEMENT ") +
                    (p.type == Type::kF16 ? "Float16" : "BFloat16") + "\n#define HEAD_SIZE " +
                    std::to_string(p.qk_dim) + "\n#define VALUE_SIZE " + std::to_string(p.v_dim) +
                    "\n";
  own.type = own.stored = p.type, own.head_size = p.qk_dim, own.value_size = p.v_dim;
  own.stored_sizes[0] = p.qk_dim, own.stored_sizes[1] = p.v_dim;
  own.rows = call.rows, own.kv_heads = call.kv_heads, own.group = call.group;
  own.q_len = p.q_len, own.kv_len = p.kv_len, own.score.scale = p.scale;
  const Sequences& all = own.sequences = call.sequences;
  own.spans = all.spans.data ? all.per_row : 0;
  own.has_lengths = all.lengths[kQuerySide].data || all.lengths[kKeySide].data;
  own.query = call.query, own.key = call.key, own.value = call.value;
  own.out = call.out, own.dout = call.dout;
  own.dquery = call.dquery, own.dkey = call.dkey, own.dvalue = call.dvalue;
  own.lse = call.lse, own.has_lse_by_token = call.is_ragged();
  return hopper::backward::WorkspaceShape(own).RowsPerLaunch() ? std::optional(own) : std::nullopt;
}

}  // namespace jax_fattn::v1
