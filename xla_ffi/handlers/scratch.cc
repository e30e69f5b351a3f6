#include "xla_ffi/handlers/scratch.h"

#include <algorithm>
#include <atomic>
#include <map>

#include "xla_ffi/runtime/streams.h"

namespace jax_fattn {
namespace {

constexpr size_t kAlignment = 16;  // XLA refuses to promise more, though it gives 256.

// ffi::ScratchAllocator would free the block when the handler returns.
void* AllocateFromXla(const ffi::Context& context, size_t bytes) {
  XLA_FFI_DeviceMemory_Allocate_Args args{XLA_FFI_DeviceMemory_Allocate_Args_STRUCT_SIZE,
                                          nullptr,
                                          context.ctx(),
                                          bytes,
                                          kAlignment,
                                          nullptr};
  XLA_FFI_Error* error = context.api()->XLA_FFI_DeviceMemory_Allocate(&args);
  if (error) ffi::internal::DestroyError(context.api(), error);
  return error ? nullptr : args.data;
}

void ReturnToXla(const ffi::Context& context, const Block& block) {
  XLA_FFI_DeviceMemory_Free_Args args{XLA_FFI_DeviceMemory_Free_Args_STRUCT_SIZE, nullptr,
                                      context.ctx(), block.bytes, block.data};
  if (XLA_FFI_Error* error = context.api()->XLA_FFI_DeviceMemory_Free(&args))
    ffi::internal::DestroyError(context.api(), error);
}

// Blocks are kept by the id of a main stream, which tells one allocator from another.
struct Abandoned {
  std::mutex mutex;
  std::map<uint64_t, std::vector<Block>> blocks;
  std::atomic<bool> is_empty = true;  // Every call of every execution asks.
};

Abandoned& TheAbandoned() {
  static auto* const abandoned = new Abandoned;  // Programs are still destroyed at exit.
  return *abandoned;
}

}  // namespace

LastingMemory::~LastingMemory() {
  if (blocks_.empty()) return;
  Abandoned& abandoned = TheAbandoned();
  const std::lock_guard<std::mutex> lock(abandoned.mutex);
  for (const Block& block : blocks_) abandoned.blocks[main_id_].push_back(block);
  abandoned.is_empty = false;
}

void* LastingMemory::Take(const ffi::Context& context, Stream main, size_t bytes,
                          const std::vector<Block>& taken) {
  const std::lock_guard<std::mutex> lock(mutex_);
  for (const Block& block : blocks_) {
    const auto is_it = [&](const Block& other) { return other.data == block.data; };
    if (block.bytes == bytes && std::none_of(taken.begin(), taken.end(), is_it)) return block.data;
  }
  main_id_ = IdOf(main);
  void* data = AllocateFromXla(context, bytes);
  if (data) blocks_.push_back({data, bytes});
  return data;
}

void LastingMemory::FreeAbandoned(const ffi::Context& context, Stream main) {
  Abandoned& abandoned = TheAbandoned();
  if (abandoned.is_empty) return;
  const uint64_t id = IdOf(main);
  const std::lock_guard<std::mutex> lock(abandoned.mutex);
  for (const Block& block : abandoned.blocks[id]) ReturnToXla(context, block);
  abandoned.blocks.erase(id);
  abandoned.is_empty = abandoned.blocks.empty();
}

void* Scratch::Allocate(size_t bytes) {
  Require(main_ != nullptr, "its target was registered without the stage \"initialize\"");
  if (IsRecording(stream_)) {
    return borrowed_.emplace_back(Block{lasting_.Take(context_, main_, bytes, borrowed_), bytes})
        .data;
  }
  void* data = AllocateFromXla(context_, bytes);
  if (!data) return nullptr;
  allocated_.push_back({data, bytes});
  if (stream_ != main_) WaitFor(stream_, main_);
  return data;
}

Scratch::~Scratch() {
  try {
    if (!allocated_.empty() && stream_ != main_) WaitFor(main_, stream_);
  } catch (const std::exception&) {
    // The context is broken, so nothing runs in it any more.
  }
  for (const Block& block : allocated_) ReturnToXla(context_, block);
}

}  // namespace jax_fattn
