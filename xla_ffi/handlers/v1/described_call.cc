#include "xla_ffi/handlers/v1/described_call.h"

#include <algorithm>
#include <deque>

#include "xla_ffi/cudnn/slicing.h"
#include "xla_ffi/handlers/targets.h"
#include "xla_ffi/handlers/v1/decoder.h"

namespace jax_fattn {
namespace {

template <typename Value>
Value Named(const std::map<std::string, Value>& values, const std::string& name) {
  Require(values.count(name), "unknown name " + name);
  return values.at(name);
}

Target TargetNamed(const std::string& name) {
#define ENTRY(name, target) {#name, Target::target},
  return Named<Target>({JAX_FATTN_TARGETS(ENTRY)}, name);
}

XLA_FFI_DataType TypeNamed(const std::string& name) {
  return Named<XLA_FFI_DataType>({{"float16", XLA_FFI_DataType_F16},
                                  {"bfloat16", XLA_FFI_DataType_BF16},
                                  {"float32", XLA_FFI_DataType_F32},
                                  {"float8_e4m3fn", XLA_FFI_DataType_F8E4M3FN},
                                  {"float8_e5m2", XLA_FFI_DataType_F8E5M2},
                                  {"int32", XLA_FFI_DataType_S32},
                                  {"uint32", XLA_FFI_DataType_U32}},
                                 name);
}

std::vector<XLA_FFI_Buffer> BuffersOf(std::vector<DescribedCall::Buffer>& described) {
  std::vector<XLA_FFI_Buffer> buffers;
  for (auto& [type, dims] : described) {
    buffers.push_back({sizeof(XLA_FFI_Buffer), nullptr, TypeNamed(type), nullptr,
                       static_cast<int64_t>(dims.size()), dims.data()});
  }
  return buffers;
}

class Attributes {
 public:
  explicit Attributes(std::map<std::string, DescribedCall::Attribute>& described) {
    for (auto& [name, attribute] : described) {  // Sorted by name, as XLA's are.
      names_.push_back(&texts_.emplace_back(XLA_FFI_ByteSpan{name.data(), name.size()}));
      std::visit([&](auto& value) { Add(value); }, attribute);
    }
    list_ = {sizeof(XLA_FFI_Attrs), nullptr,       static_cast<int64_t>(kinds_.size()),
             kinds_.data(),         names_.data(), values_.data()};
  }

  const XLA_FFI_Attrs* list() const { return &list_; }

 private:
  void Add(bool& value) { AddScalar({XLA_FFI_DataType_PRED, &value}); }
  void Add(int64_t& value) { AddScalar({XLA_FFI_DataType_S64, &value}); }
  void Add(double& value) { AddScalar({XLA_FFI_DataType_F64, &value}); }
  void Add(std::string& text) {
    kinds_.push_back(XLA_FFI_AttrType_STRING);
    values_.push_back(&texts_.emplace_back(XLA_FFI_ByteSpan{text.data(), text.size()}));
  }
  void Add(std::vector<int64_t>& array) {
    kinds_.push_back(XLA_FFI_AttrType_ARRAY);
    arrays_.push_back({XLA_FFI_DataType_S64, array.size(), array.data()});
    values_.push_back(&arrays_.back());
  }
  void AddScalar(XLA_FFI_Scalar scalar) {
    kinds_.push_back(XLA_FFI_AttrType_SCALAR);
    values_.push_back(&scalars_.emplace_back(scalar));
  }

  std::deque<XLA_FFI_ByteSpan> texts_;
  std::deque<XLA_FFI_Scalar> scalars_;
  std::deque<XLA_FFI_Array> arrays_;
  std::vector<XLA_FFI_AttrType> kinds_;
  std::vector<XLA_FFI_ByteSpan*> names_;
  std::vector<void*> values_;
  XLA_FFI_Attrs list_;
};

}  // namespace

std::vector<cudnn::Problem> ProblemsOf(DescribedCall described) {
  const Attributes attributes(described.attributes);
  const Frame frame{BuffersOf(described.operands), BuffersOf(described.results),
                    ffi::Dictionary(attributes.list())};
  const cudnn::Call call = v1::Decode(TargetNamed(described.target), frame.WithAnyAddresses());

  std::vector<cudnn::Problem> problems;
  for (const cudnn::Slice& slice : cudnn::SliceCall(call)) {
    const cudnn::Problem problem = cudnn::ProblemOf(call, slice, /*device=*/0);
    if (!std::count(problems.begin(), problems.end(), problem)) problems.push_back(problem);
  }
  return problems;
}

}  // namespace jax_fattn
