// Our own kernels: compiled, loaded into each device, and launched.
// Failures throw std::runtime_error.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "xla_ffi/runtime/compiler.h"
#include "xla_ffi/runtime/device.h"

struct CUfunc_st;

namespace jax_fattn {

// Gives the cubin from memory, else from disk, else from the compiler. Threads that want the same
// one compile once.
const std::string& CubinOf(const Variant& variant);

struct KernelCounts {
  int64_t compiled, read_from_disk;  // These count variants, in this process.
};
KernelCounts CountKernels();

// Loads a variant into the current device, once. That waits for all of the device's work, with a
// lock of the driver's that other devices' threads need.
void LoadKernels(const Variant& variant);

// An early kernel starts when the one before lets it, and must itself wait for that one's end.
enum class Start { kInTurn, kEarly };

struct Threads {
  Threads(int x, int y = 1) : x(x), y(y) {}

  unsigned x, y;
};

// A variant's kernels on the current device. They are never unloaded, so neither work in flight nor
// a CUDA graph can outlive them.
class Module {
 public:
  using Functions = std::map<std::string, CUfunc_st*, std::less<>>;

  // Refuses a variant that is not loaded.
  Module(const Variant& variant, Stream stream);

  void Launch(const char* kernel, unsigned blocks, Threads threads, unsigned shared_bytes,
              const void* params, Start start = Start::kInTurn) const;

 private:
  const Functions* functions_;
  Stream stream_;
};

}  // namespace jax_fattn
