// A compiled cuDNN attention graph. Failures throw std::runtime_error with cuDNN's reason.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "xla_ffi/cudnn/library.h"
#include "xla_ffi/cudnn/problem.h"

namespace jax_fattn::cudnn {

class Plan {
 public:
  // Needs the problem's device to be current.
  Plan(const Problem& problem, CudnnHandle handle);
  ~Plan();

  const Problem& problem() const { return problem_; }
  int64_t workspace_bytes() const { return workspace_bytes_; }
  const std::string& engine() const { return engine_; }

  // Enqueues the graph on the handle's stream. Pointers of ports that it lacks are ignored.
  // The frontend's graph has caches that this writes to, and that the handle's lock guards.
  void Execute(CudnnHandle handle, const Pointers& pointers, void* workspace) const;

 private:
  struct Compiled;
  const Problem problem_;
  std::unique_ptr<Compiled> compiled_;
  int64_t workspace_bytes_ = 0;
  std::string engine_;
};

// A GPU that need not be here.
struct DescribedDevice {
  int architecture;        // 90 for sm90.
  std::string properties;  // They are in the JSON of cuDNN's device properties.
};

// Takes the steps of Plan's constructor with no GPU, and names the engine. Without `compiles` it
// stops before NVRTC, which takes nearly all the time.
std::string PlanWithoutDevice(const Problem& problem, const DescribedDevice& device, bool compiles);

}  // namespace jax_fattn::cudnn
