// Device memory from XLA's allocator. That knows of no stream: it hands out a freed block at once,
// which is safe only if all uses are in the order of the device's main stream.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

#include "xla_ffi/handlers/frame.h"
#include "xla_ffi/runtime/device.h"

namespace jax_fattn {

struct Block {
  void* data;
  size_t bytes;
};

// What a call's CUDA graphs use on one device. They run in turn, so they all share it.
class LastingMemory {
 public:
  LastingMemory() = default;
  LastingMemory(const LastingMemory&) = delete;
  LastingMemory& operator=(const LastingMemory&) = delete;
  // Only a handler can reach the allocator, so the blocks wait for FreeAbandoned.
  ~LastingMemory();

  // One that is not among `taken`, or null.
  void* Take(const ffi::Context& context, Stream main, size_t bytes,
             const std::vector<Block>& taken);

  // Frees the blocks of the destroyed programs that ran on `main`.
  static void FreeAbandoned(const ffi::Context& context, Stream main);

 private:
  std::mutex mutex_;
  uint64_t main_id_ = 0;
  std::vector<Block> blocks_;
};

// The memory of one handler's work on `stream`. Off the main stream, that work is put between the
// main stream's earlier and later work.
class Scratch {
 public:
  Scratch(const ffi::Context& context, Stream stream, Stream main, LastingMemory& lasting)
      : context_(context), stream_(stream), main_(main), lasting_(lasting) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  void* Allocate(size_t bytes);  // Null if there is no room.

 private:
  const ffi::Context context_;
  const Stream stream_, main_;
  LastingMemory& lasting_;
  std::vector<Block> allocated_, borrowed_;
};

}  // namespace jax_fattn
