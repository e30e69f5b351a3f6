// The Python module jax_fattn._native.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "xla_ffi/cudnn/executor.h"
#include "xla_ffi/handlers/targets.h"
#include "xla_ffi/handlers/v1/described_call.h"
#include "xla_ffi/launch/backward_workspace.h"
#include "xla_ffi/launch/families.h"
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

// The lowering asks for the sizes of workspaces.
void AddWorkspaces(nb::module_& module) {
  nb::class_<Shape>(module, "Shape")
      .def(nb::init<>())
      .def_rw("rows", &Shape::rows)
      .def_rw("kv_heads", &Shape::kv_heads)
      .def_rw("group", &Shape::group)
      .def_rw("q_len", &Shape::q_len)
      .def_rw("kv_len", &Shape::kv_len)
      .def_rw("head_size", &Shape::head_size)
      .def_rw("value_size", &Shape::value_size)
      .def_rw("spans", &Shape::spans)
      .def_rw("has_lengths", &Shape::has_lengths)
      .def_rw("has_ids", &Shape::has_ids)
      .def_rw("mask_differs_within_group", &Shape::mask_differs_within_group)
      .def_rw("is_paged", &Shape::is_paged)
      .def_rw("list_entries", &Shape::list_entries)
      .def_rw("chunk_tokens", &Shape::chunk_tokens)
      .def_rw("multiprocessors", &Shape::multiprocessors)
      .def("set_configs", [](Shape& shape, std::string config, std::string other) {
        shape.config = {config}, shape.other_config = {other};
      });
  module.def("forward_bytes", ForwardBytes);
  module.def("eight_bit_bytes", EightBitBytes);
  module.def("list_bytes", ListBytes);
  module.def("list_shared_bytes", ListSharedBytes);
  module.def("decode_bytes", DecodeBytes);
  module.def("fixed_decode_slots", FixedDecodeSlots);
  module.def("backward_bytes", [](const Shape& given) {
    const hopper::backward::WorkspaceShape shape(given);
    return shape.RowsPerLaunch() ? std::optional(shape.WorkspaceBytes()) : std::nullopt;
  });
  module.def("backward_key_tile", [](const Shape& shape) {
    return hopper::backward::WorkspaceShape(shape).sizes.key_tile();
  });
  module.def("backward_can_own_rows", [](const Shape& shape) {
    return hopper::backward::WorkspaceShape(shape).CanOwnRows();
  });
  module.def("portable_decode_shared_bytes",
             [](std::string config) { return PortableDecodeSharedBytes({config}); });
  module.def("portable_bytes", PortableBytes);
  module.def("portable_shared_bytes", [](std::string config) {
    return PortableSharedBytes({config}, Config{config}["STAGES"]);
  });
}

// These are for tests, which name a variant by its file, its architecture and its config.
void AddCompiling(nb::module_& module) {
  module.def("compile", [](std::string path, std::string architecture, std::string config) {
    const Compiled compiled =
        (nb::gil_scoped_release(), Compile({path, architecture, {config}, {}}));
    return std::tuple(nb::bytes(compiled.cubin.data(), compiled.cubin.size()), compiled.log);
  });
  module.def("cubin", [](std::string path, std::string architecture, std::string config) {
    const std::string& cubin =
        (nb::gil_scoped_release(), CubinOf({path, architecture, {config}, {}}));
    return nb::bytes(cubin.data(), cubin.size());
  });
}

// These are for tests. Problems travel as bytes, since each cuDNN needs a process of its own.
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
  module.def("count_launches", CountLaunches);
  module.def("device_size", [](int device) {
    const auto [multiprocessors, shared_bytes] = SizeOf(device);
    return std::tuple(multiprocessors, shared_bytes);
  });
  module.def("driver_version", DriverVersion);
  module.def("nvrtc_version", NvrtcVersion);
  module.def("nvrtc_architectures", NvrtcArchitectures);
  module.def("count_kernels", [] {
    const KernelCounts counts = CountKernels();
    return std::tuple(counts.compiled, counts.read_from_disk);
  });

  AddWorkspaces(module), AddCompiling(module), AddPlanningWithoutDevice(module);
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
