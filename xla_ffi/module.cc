// The Python module jax_fattn._native.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "xla_ffi/capture.h"
#include "xla_ffi/executor.h"
#include "xla_ffi/handlers.h"
#include "xla_ffi/hopper/backward.h"
#include "xla_ffi/hopper/shape.h"

namespace nb = nanobind;
using jax_fattn::Plans;

NB_MODULE(_native, module) {
  // These wait for plans that are being built or freed, perhaps by a thread that needs the GIL.
  const nb::call_guard<nb::gil_scoped_release> without_gil;

  module.def("handlers", [] {
    nb::dict handlers;
#define ADD(name) handlers[#name] = nb::capsule(reinterpret_cast<void*>(name))
    ADD(jax_fattn_forward_v1);
    ADD(jax_fattn_backward_v1);
    ADD(jax_fattn_paged_v1);
    ADD(jax_fattn_recordable_forward_v1);
    ADD(jax_fattn_recordable_backward_v1);
    ADD(jax_fattn_recordable_paged_v1);
#undef ADD
    return handlers;
  });
  module.def("ffi_version", [] { return std::tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR); });
  module.def("cudnn_version", jax_fattn::CudnnVersion);
  module.def("hopper_calls", jax_fattn::hopper::CallsRun);
  module.def("hopper_workspace_bytes",
             [](int64_t rows, int64_t q_len, int64_t kv_len, int64_t kv_heads, int64_t group,
                int64_t head_size, int64_t spans, bool has_lengths, bool has_ids) {
               const jax_fattn::hopper::Shape shape{rows,      q_len, kv_len,      kv_heads, group,
                                                    head_size, spans, has_lengths, has_ids};
               return shape.Fits() ? std::optional(shape.WorkspaceBytes()) : std::nullopt;
             });
  module.def("has_nvrtc", jax_fattn::HasNvrtc);
  module.def("plan_cache_info", [] {
    const auto info = Plans().Info();
    return std::tuple(info.hits, info.misses, info.maxsize, info.currsize);
  });
  module.def(
      "clear_plan_cache",
      [] {
        Plans().Clear();
        jax_fattn::FreeReleasedResources();
      },
      without_gil);
  module.def(
      "cached_plans",
      [] {
        std::vector<std::tuple<std::string, std::string, int64_t>> rows;
        for (const auto& plan : Plans().Plans()) {
          rows.emplace_back(Describe(plan->problem()), plan->engine(), plan->workspace_bytes());
        }
        return rows;
      },
      without_gil);
}
