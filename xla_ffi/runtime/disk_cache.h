// Keeps compiled kernels between processes, which may use it at the same time.
// Whatever goes wrong with it is only a miss.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <utility>

namespace jax_fattn {

class DiskCache {
 public:
  // With an empty path, it keeps nothing.
  explicit DiskCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // JAX_FATTN_CACHE_DIR, or else a folder in the user's cache.
  static DiskCache FromEnvironment();

  std::optional<std::string> Read(const std::string& key) const;
  void Write(const std::string& key, const std::string& value) const;

 private:
  std::filesystem::path FileOf(const std::string& key) const;

  std::filesystem::path folder_;
};

}  // namespace jax_fattn
