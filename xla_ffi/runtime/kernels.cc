#include "xla_ffi/runtime/kernels.h"

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "xla_ffi/runtime/disk_cache.h"
#include "xla_ffi/runtime/driver.h"

namespace jax_fattn {
namespace {

std::atomic<int64_t> compiled = 0, read_from_disk = 0;

// Makes each value once and keeps it. Different ones are made in parallel, and a failure is not
// kept.
template <typename Key, typename Value>
class Memo {
 public:
  template <typename Make>
  const Value& Get(const Key& key, const Make& make) {
    std::unique_lock<std::mutex> finding(mutex_);
    auto& [mutex, value] = entries_[key];
    finding.unlock();
    std::lock_guard<std::mutex> making(mutex);
    if (!value) value = make();
    return *value;
  }

 private:
  std::mutex mutex_;
  std::map<Key, std::pair<std::mutex, std::optional<Value>>> entries_;
};

Memo<std::string, std::string>& Cubins() {
  static auto* const cubins = new Memo<std::string, std::string>;
  return *cubins;
}

std::string ReadOrCompile(const Variant& variant) {
  const DiskCache disk = DiskCache::FromEnvironment();
  const std::string key = CompilationKey(variant);
  if (auto stored = disk.Read(key)) return ++read_from_disk, *std::move(stored);
  std::string cubin = Compile(variant).cubin;
  ++compiled;
  disk.Write(key, cubin);
  return cubin;
}

// Loads it, and lets it have all the shared memory.
CUfunction FindFunction(CUmodule module, const char* kernel) {
  CUfunction function;
  CALL_DRIVER(cuModuleGetFunction, &function, module, kernel);
  int most, declared;
  CALL_DRIVER(cuDeviceGetAttribute, &most, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
              CurrentDevice());
  CALL_DRIVER(cuFuncGetAttribute, &declared, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function);
  CALL_DRIVER(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
              most - declared);
  return function;
}

Memo<std::pair<Context, std::string>, Module::Functions>& Modules() {
  static auto* const modules = new Memo<std::pair<Context, std::string>, Module::Functions>;
  return *modules;
}

}  // namespace

const std::string& CubinOf(const Variant& variant) {
  return Cubins().Get(variant.Name(), [&] { return ReadOrCompile(variant); });
}

KernelCounts CountKernels() { return {compiled, read_from_disk}; }

void LoadKernels(const Variant& variant) {
  Modules().Get({CurrentContext(), variant.Name()}, [&] {
    CUmodule module;
    CALL_DRIVER(cuModuleLoadData, &module, CubinOf(variant).data());
    Module::Functions functions;
    for (const char* kernel : variant.kernels) functions[kernel] = FindFunction(module, kernel);
    return functions;
  });
}

Module::Module(const Variant& variant, Stream stream) : stream_(stream) {
  functions_ = &Modules().Get({CurrentContext(), variant.Name()}, [&]() -> Functions {
    throw std::logic_error(variant.Name() + " was not loaded");
  });
}

void Module::Launch(const char* kernel, unsigned blocks, Threads threads, unsigned shared_bytes,
                    const void* params, Start start) const {
  const auto found = functions_->find(kernel);
  if (found == functions_->end()) throw std::logic_error(std::string(kernel) + " was not loaded");
  void* arguments[] = {const_cast<void*>(params)};
  CUlaunchAttribute early{};
  early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  early.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{
      blocks, 1, 1, threads.x, threads.y, 1, shared_bytes, stream_, &early, start == Start::kEarly};
  CALL_DRIVER(cuLaunchKernelEx, &config, found->second, arguments, nullptr);
}

}  // namespace jax_fattn
