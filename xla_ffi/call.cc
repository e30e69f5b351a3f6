#include "xla_ffi/call.h"

#include <stdexcept>
#include <string>
#include <string_view>

namespace jax_fattn {
namespace {

namespace ffi = xla::ffi;

void Require(bool condition, std::string_view what) {
  if (!condition) throw std::invalid_argument("malformed call: " + std::string(what));
}

template <typename T>
T Unwrap(ffi::ErrorOr<T> result) {
  if (result.has_error()) Require(false, result.error().message());
  return std::move(result).value();
}

Type TypeOf(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F16:
      return Type::kF16;
    case ffi::BF16:
      return Type::kBF16;
    case ffi::F32:
      return Type::kF32;
    case ffi::F8E4M3FN:
      return Type::kE4M3;
    case ffi::F8E5M2:
      return Type::kE5M2;
    default:
      throw std::invalid_argument("malformed call: unsupported element type");
  }
}

char* Bytes(const ffi::AnyBuffer& buffer) { return static_cast<char*>(buffer.untyped_data()); }

// The size of an axis counted from the end: 1 is the last.
int64_t FromEnd(const ffi::AnyBuffer& buffer, size_t axis) {
  const auto dims = buffer.dimensions();
  Require(dims.size() >= axis, "an operand has too few dimensions");
  return dims[dims.size() - axis];
}

RowValues PerRow(const ffi::AnyBuffer& buffer, const Call& call) {
  Require(ffi::ByteWidth(buffer.element_type()) == 4, "row values must be four bytes wide");
  return {static_cast<const int32_t*>(buffer.untyped_data()),
          static_cast<int64_t>(buffer.element_count()) / call.rows};
}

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

void DecodeOptions(const ffi::Dictionary& attributes, Call& call) {
  Problem& p = call.problem;
  p.scale = Unwrap(attributes.get<double>("scale"));
  p.soft_cap = Unwrap(attributes.get<double>("soft_cap"));
  p.dropout_rate = Unwrap(attributes.get<double>("dropout_rate"));
  p.left = call.sequences.left = Unwrap(attributes.get<int64_t>("left"));
  p.right = call.sequences.right = Unwrap(attributes.get<int64_t>("right"));
  p.bottom_right = call.sequences.bottom_right = Unwrap(attributes.get<bool>("bottom_right"));
  p.deterministic = Unwrap(attributes.get<bool>("reproducible"));
  call.mask_padding = Unwrap(attributes.get<bool>("mask_padding"));
  call.prefers_hopper = Unwrap(attributes.get<bool>("prefers_hopper"));
  call.trusts_padding = Unwrap(attributes.get<bool>("trusts_padding"));
  for (int64_t capacity : Unwrap(attributes.get<ffi::Span<const int64_t>>("other_capacities"))) {
    if (capacity > 0) call.other_capacities.push_back(capacity);
  }
  if (attributes.contains("dense_twin_has_lengths")) {
    call.dense_twin_has_lengths = Unwrap(attributes.get<bool>("dense_twin_has_lengths"));
  }
  call.mapped_dims = Unwrap(attributes.get<int64_t>("mapped_dims"));
  const auto block = Unwrap(attributes.get<ffi::Span<const int64_t>>("launch_block"));
  Require(block.size() == 2, "launch_block is not a pair");
  call.block_rows = block[0], call.block_heads = block[1];
}

void DecodeShapes(Target target, const ffi::AnyBuffer& query, const ffi::AnyBuffer& key,
                  const ffi::AnyBuffer& value, Call& call) {
  Problem& p = call.problem;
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
  if (name == "q_lengths") {
    call.sequences.lengths[kQuerySide] = PerRow(buffer, call);
  } else if (name == "kv_lengths") {
    call.sequences.lengths[kKeySide] = PerRow(buffer, call);
  } else if (name == "spans") {
    call.sequences.spans = PerRow(buffer, call);
    call.sequences.per_row = FromEnd(buffer, 2);
  } else if (name == "ids") {
    call.ids = PerRow(buffer, call);
  } else if (name == "seeds") {
    call.seeds = PerRow(buffer, call);
  } else if (name == "descale") {
    call.descale = PerRow(buffer, call);
  } else if (name == "page_table") {
    call.page_table = PerRow(buffer, call);
    call.problem.kv_len = FromEnd(buffer, 1) * call.problem.page_size;
  } else {
    Require(false, "unknown operand " + std::string(name) + "; upgrade jax_fattn");
  }
}

}  // namespace

int64_t Call::RowOffset(const LogitsOperand& operand, int64_t row) const {
  int64_t offset = 0;
  for (size_t axis = batch_dims.size(); axis-- > 0; row /= batch_dims[axis]) {
    offset += row % batch_dims[axis] * operand.batch_strides[axis];
  }
  return offset;
}

Call DecodeCall(Target target, ffi::RemainingArgs args, ffi::RemainingRets results,
                ffi::Dictionary attributes) {
  size_t position = 0;
  const auto next = [&] { return Unwrap(args.get<ffi::AnyBuffer>(position++)); };
  const auto result = [&](size_t index) { return *Unwrap(results.get<ffi::AnyBuffer>(index)); };

  Call call;
  DecodeOptions(attributes, call);
  const auto query = next(), key = next(), value = next();
  DecodeShapes(target, query, key, value, call);
  call.query = Bytes(query), call.key = Bytes(key), call.value = Bytes(value);
  if (target == Target::kBackward) {
    call.problem.is_backward = true;
    call.out = Bytes(next());
    call.residual = reinterpret_cast<float*>(Bytes(next()));
    call.dout = Bytes(next());
    call.dquery = Bytes(result(0)), call.dkey = Bytes(result(1)), call.dvalue = Bytes(result(2));
  } else {
    call.out = Bytes(result(0));
    if (results.size() > 1) call.residual = reinterpret_cast<float*>(Bytes(result(1)));
  }

  const auto shared = Unwrap(attributes.get<ffi::Span<const int64_t>>("shared_axes"));
  auto names = Unwrap(attributes.get<std::string_view>("operands"));
  for (size_t addends = 0; !names.empty();) {
    const std::string_view name = names.substr(0, names.find(','));
    names.remove_prefix(std::min(names.size(), name.size() + 1));
    if (name == "bias") {
      Require(addends < shared.size() && addends < kMaxAddends, "too many biases");
      call.addends[addends] = DecodeLogits(next(), shared[addends], call);
      ++addends;
    } else {
      DecodeOptional(name, next(), call);
    }
  }
  if (target == Target::kBackward && results.size() > 3) {
    Require(call.addends[0].data, "dbias without a bias");
    call.dbias = DecodeLogits(result(3), shared[0], call);
  }
  call.sequences.tokens[kQuerySide] = call.problem.q_len;
  call.sequences.tokens[kKeySide] = call.problem.kv_len;
  return call;
}

}  // namespace jax_fattn
