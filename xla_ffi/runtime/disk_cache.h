// Keeps compiled kernels between processes, which may use it at the same time.
// Whatever goes wrong with it is only a miss.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>

namespace jax_fattn {

class DiskCache {
 public:
  static constexpr uintmax_t kMostBytes = 256 << 20;  // That holds about 2,000 kernels.

  // With an empty path, it keeps nothing.
  explicit DiskCache(std::filesystem::path folder, uintmax_t most_bytes = kMostBytes)
      : folder_(std::move(folder)), most_bytes_(most_bytes) {}

  // JAX_FATTN_CACHE_DIR, or else a folder in the user's cache.
  static DiskCache FromEnvironment();

  std::optional<std::string> Read(const std::string& key) const;
  // It then removes the files that were used least recently, until the rest fit.
  void Write(const std::string& key, const std::string& value) const;

 private:
  std::filesystem::path FileOf(const std::string& key) const;
  void Evict() const;

  std::filesystem::path folder_;
  uintmax_t most_bytes_;
};

}  // namespace jax_fattn
