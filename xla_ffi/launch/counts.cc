#include <mutex>

#include "xla_ffi/launch/families.h"

namespace jax_fattn {

namespace {

std::mutex mutex;
auto& counts = *new std::map<std::string, int64_t>;  // Calls may still run at exit.

}  // namespace

void NoteLaunch(const std::string& kernel, const Problem&) {
  const std::lock_guard<std::mutex> lock(mutex);
  ++counts[kernel];
}

std::map<std::string, int64_t> CountLaunches() {
  const std::lock_guard<std::mutex> lock(mutex);
  return counts;
}

}  // namespace jax_fattn
