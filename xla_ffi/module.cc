// The Python module jax_fattn._native.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "xla_ffi/cudnn/executor.h"
#include "xla_ffi/handlers/described_call.h"
#include "xla_ffi/handlers/overlap.h"
#include "xla_ffi/handlers/targets.h"
#include "xla_ffi/launch/backward.h"
#include "xla_ffi/launch/forward.h"
#include "xla_ffi/launch/forward_jobs.h"
#include "xla_ffi/launch/portable.h"
#include "xla_ffi/launch/serving.h"
#include "xla_ffi/runtime/kernels.h"

namespace nb = nanobind;
using namespace jax_fattn;
using cudnn::Plans;

namespace {

nb::dict Stages(XLA_FFI_Handler* instantiate, XLA_FFI_Handler* prepare, XLA_FFI_Handler* initialize,
                XLA_FFI_Handler* execute) {
  nb::dict stages;
  stages["instantiate"] = nb::capsule(reinterpret_cast<void*>(instantiate));
  stages["prepare"] = nb::capsule(reinterpret_cast<void*>(prepare));
  stages["initialize"] = nb::capsule(reinterpret_cast<void*>(initialize));
  stages["execute"] = nb::capsule(reinterpret_cast<void*>(execute));
  return stages;
}

hopper::forward::Tiling TilingOf(const std::array<int, 6>& t) {
  return {t[0], t[1], t[2], t[3], t[4], t[5] != 0};
}

// The bias's dtype, and then the other fields.
using Kinds = std::tuple<std::string, bool, bool, bool, bool, bool>;

hopper::TermKinds KindsOf(const Kinds& kinds) {
  const auto& [bias, has_lines, has_kept_keys, has_slopes, has_dropout, has_scales] = kinds;
  return {TypeNamed(bias), has_lines, has_kept_keys, has_slopes, has_dropout, has_scales};
}

// For tests. Problems travel as bytes, since each cuDNN needs a process of its own.
void AddPlanningWithoutDevice(nb::module_& module) {
  using Buffers = std::vector<DescribedCall::Buffer>;
  module.def("problems_of", [](std::string target, Buffers operands, Buffers results,
                               std::map<std::string, DescribedCall::Attribute> attributes) {
    std::vector<std::tuple<nb::bytes, std::string>> problems;
    for (const cudnn::Problem& problem : ProblemsOf({target, operands, results, attributes})) {
      problems.emplace_back(nb::bytes(&problem, sizeof(problem)), Describe(problem));
    }
    return problems;
  });
  module.def("plan_without_device",
             [](nb::bytes bytes, int architecture, std::string properties, bool compiles) {
               cudnn::Problem problem;
               if (bytes.size() != sizeof(problem)) throw nb::value_error("not a problem");
               std::memcpy(&problem, bytes.data(), sizeof(problem));
               return cudnn::PlanWithoutDevice(problem, {architecture, properties}, compiles);
             });
}

}  // namespace

NB_MODULE(_native, module) {
  module.def("handlers", [] {
    nb::dict handlers;
#define ADD_STAGES(symbol) \
  handlers[#symbol] = Stages(symbol##_instantiate, symbol##_prepare, symbol##_initialize, symbol);
#define ADD(name, target) ADD_STAGES(jax_fattn_##name) ADD_STAGES(jax_fattn_recordable_##name)
    JAX_FATTN_TARGETS(ADD)
    return handlers;
  });
  module.def("state_type", [] {
    return std::map<std::string, nb::capsule>{
        {"type_id", nb::capsule(jax_fattn_state_type_id())},
        {"type_info", nb::capsule(jax_fattn_state_type_info())}};
  });
  module.def("build_digest", BuildDigest);
  module.def("ffi_version", [] { return std::tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR); });
  module.def("cudnn_version", cudnn::CudnnVersion);
  module.def("cudnn_cuda_version", cudnn::CudnnCudaVersion);
  module.def("hopper_calls", [] {
    return std::tuple(hopper::forward::CallsRun() + hopper::decode::CallsRun() +
                          portable::CallsRun(portable::kForward),
                      hopper::CallsRun() + portable::CallsRun(portable::kDQuery));
  });
  module.def("portable_calls", [](int pass) { return portable::CallsRun(portable::Pass(pass)); });
  module.def("hopper_serving_calls", hopper::decode::CallsRun);
  module.def("hopper_serving_bytes", hopper::decode::WorkspaceBytes);
  module.def("hopper_fixed_partials", hopper::decode::FixedSlots);
  module.def("hopper_forward_row_bytes", [](int64_t sequences, bool has_ids) {
    return hopper::forward::Scratch(nullptr, 1, sequences, has_ids).bytes;
  });
  module.def("hopper_masked_row_bytes",
             [](int64_t q_len, int64_t kv_heads, int64_t group, bool differs_within_group,
                int64_t value_size, std::vector<std::array<int, 6>> tilings, int slots) {
               hopper::forward::Call row{};
               row.rows = 1, row.kv_heads = kv_heads, row.group = group;
               row.sequences.tokens[kQuerySide] = q_len;
               row.mask.differs_within_group = differs_within_group;
               row.configuration.value_size = value_size;
               for (const auto& t : tilings) row.configuration.ways.push_back({TilingOf(t), 1});
               return hopper::forward::JobBytes(row, slots);
             });
  module.def("hopper_backward_bytes",
             [](int64_t rows, int64_t q_len, int64_t kv_len, int64_t kv_heads, int64_t group,
                int head_size, int value_size, int64_t spans, bool has_lengths, bool has_ids,
                bool has_mask, bool is_ordered, bool has_dropout) {
               const hopper::Shape shape{
                   rows,  q_len,       kv_len,  kv_heads, group,      {head_size, value_size},
                   spans, has_lengths, has_ids, has_mask, is_ordered, has_dropout};
               return shape.RowsPerLaunch() ? std::optional(shape.WorkspaceBytes()) : std::nullopt;
             });
  module.def("hopper_key_tile", [](int head_size, int value_size) {
    return hopper::Sizes{head_size, value_size}.key_tile();
  });

  module.def("driver_version", DriverVersion);
  module.def("nvrtc_version", NvrtcVersion);
  module.def("nvrtc_architectures", NvrtcArchitectures);
  nb::class_<Variant>(module, "Variant").def("__str__", &Variant::Name);
  module.def("hopper_backward_variant", [](bool is_half, int64_t head_size, int64_t value_size,
                                           bool has_mask, bool has_cap, bool is_ordered,
                                           Kinds terms, bool stores_dbias) {
    return hopper::BackwardVariant({is_half ? Type::kF16 : Type::kBF16, head_size, value_size,
                                    has_mask, has_cap, is_ordered, KindsOf(terms), stores_dbias});
  });
  module.def("hopper_prepare_variant", hopper::forward::PrepareVariant);
  module.def("hopper_jobs_variant", hopper::JobsVariant);
  module.def(
      "hopper_forward_variant",
      [](bool is_half, int64_t head_size, int64_t value_size, bool has_cap, bool has_ids,
         bool has_mask, bool finds_max, bool keeps_remainders, Kinds terms, std::array<int, 6> t) {
        return hopper::forward::MainVariant({is_half ? Type::kF16 : Type::kBF16,
                                             head_size,
                                             value_size,
                                             has_cap,
                                             has_ids,
                                             has_mask,
                                             finds_max,
                                             KindsOf(terms),
                                             {},
                                             keeps_remainders},
                                            TilingOf(t));
      });
  module.def("hopper_serving_variants",
             [](std::string type, std::string stored, int64_t head_size, int64_t value_size,
                bool has_cap, bool has_slopes, bool shares_pool, std::array<int, 6> t,
                bool has_few_vectors, bool has_scales, bool keeps_remainders) {
               return hopper::decode::VariantsOf({TypeNamed(type),
                                                  TypeNamed(stored),
                                                  head_size,
                                                  value_size,
                                                  has_cap,
                                                  has_slopes,
                                                  shares_pool,
                                                  {t[0], t[1], t[2], t[3], t[4], t[5]},
                                                  has_scales,
                                                  keeps_remainders,
                                                  has_few_vectors});
             });
  nb::class_<portable::Configuration>(module, "PortableKernel")
      .def("__init__",
           [](portable::Configuration* self, int pass, std::string type, int64_t head_size,
              int64_t value_size, bool is_exact, bool has_cap, bool has_mask, Kinds terms,
              std::array<int, 5> t) {
             *self = {portable::Pass(pass),
                      TypeNamed(type),
                      head_size,
                      value_size,
                      is_exact,
                      has_cap,
                      /*finds_max=*/false,
                      has_mask,
                      has_mask,
                      KindsOf(terms),
                      {t[0], t[1], t[2], t[3] != 0, t[4]}};
           })
      .def_rw("is_for_hopper", &portable::Configuration::is_for_hopper)
      .def_rw("keeps_remainders", &portable::Configuration::keeps_remainders)
      .def("shared_bytes",
           [](const portable::Configuration& c) { return c.SharedBytes(portable::kStages); })
      .def("variant", portable::VariantOf);
  module.def("variant_around_cudnn", cudnn::KernelsAroundCudnn);
  module.def("copy_back_variant", CopyBackVariant);
  module.def("compile", [](const Variant& variant) {
    const Compiled compiled = (nb::gil_scoped_release(), Compile(variant));
    return std::tuple(nb::bytes(compiled.cubin.data(), compiled.cubin.size()), compiled.log);
  });
  module.def("cubin", [](const Variant& variant) {
    const std::string* cubin;
    {
      nb::gil_scoped_release released;
      cubin = &CubinOf(variant);
    }
    return nb::bytes(cubin->data(), cubin->size());
  });
  module.def("count_kernels", [] {
    const KernelCounts counts = CountKernels();
    return std::tuple(counts.compiled, counts.read_from_disk);
  });

  AddPlanningWithoutDevice(module);
  module.def("plan_cache_info", [] {
    const auto info = Plans().Info();
    return std::tuple(info.hits, info.misses, info.maxsize, info.currsize);
  });
  module.def("clear_plan_cache", [] { Plans().Clear(); }, nb::call_guard<nb::gil_scoped_release>());
  module.def("launched_plans", [] {
    std::vector<std::tuple<std::string, std::string, int64_t>> rows;
    for (const auto& plan : Plans().Launched()) {
      rows.emplace_back(Describe(plan->problem()), plan->engine(), plan->workspace_bytes());
    }
    return rows;
  });
}
