// A file holds the whole key, the value's checksum, and the value. So neither two keys with one
// hash nor a damaged file can yield a wrong kernel.
#include "xla_ffi/runtime/disk_cache.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <random>
#include <sstream>
#include <tuple>
#include <vector>

namespace jax_fattn {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestLength = 16;
constexpr char kSuffix[] = ".jax_fattn";

std::string Digest(const std::string& bytes) {
  char digits[kDigestLength + 1];
  std::snprintf(digits, sizeof(digits), "%016zx", std::hash<std::string>()(bytes));
  return digits;
}

}  // namespace

DiskCache DiskCache::FromEnvironment() {
  if (const char* own = std::getenv("JAX_FATTN_CACHE_DIR")) return DiskCache(own);
  const char *cache = std::getenv("XDG_CACHE_HOME"), *home = std::getenv("HOME");
  if (cache && *cache) return DiskCache(fs::path(cache) / "jax_fattn/kernels");
  return DiskCache(home && *home ? fs::path(home) / ".cache/jax_fattn/kernels" : fs::path());
}

fs::path DiskCache::FileOf(const std::string& key) const {
  return folder_ / (Digest(key) + kSuffix);
}

std::optional<std::string> DiskCache::Read(const std::string& key) const {
  if (folder_.empty()) return std::nullopt;
  std::ostringstream contents;
  contents << std::ifstream(FileOf(key), std::ios::binary).rdbuf();
  const std::string file = contents.str();
  if (file.size() < key.size() + kDigestLength) return std::nullopt;
  std::string value = file.substr(key.size() + kDigestLength);
  if (file != key + Digest(value) + value) return std::nullopt;
  std::error_code read_only;
  fs::last_write_time(FileOf(key), fs::file_time_type::clock::now(), read_only);
  return value;
}

void DiskCache::Write(const std::string& key, const std::string& value) const {
  if (folder_.empty()) return;
  std::error_code error;
  fs::create_directories(folder_, error);
  // Renamed into place, so that a reader sees all of it or nothing.
  // Not by mkstemp, whose files only their owner can read, whatever the umask says.
  std::random_device random;
  const std::string draft =
      FileOf(key).string() + "." + std::to_string(random()) + "-" + std::to_string(random());
  std::ofstream file(draft, std::ios::binary);
  file << key << Digest(value) << value;
  file.close();
  if (file) fs::rename(draft, FileOf(key), error);
  fs::remove(draft, error);
  Evict();
}

void DiskCache::Evict() const {
  std::vector<std::tuple<fs::file_time_type, uintmax_t, fs::path>> files;
  uintmax_t total = 0;
  std::error_code error;
  for (fs::directory_iterator at(folder_, error), end; at != end; at.increment(error)) {
    // The folder may hold files that are not ours. A draft that a crash has left is ours.
    if (at->path().filename().string().find(kSuffix) != kDigestLength) continue;
    const uintmax_t bytes = at->file_size(error);
    if (!error) files.emplace_back(at->last_write_time(error), bytes, at->path()), total += bytes;
  }
  std::sort(files.begin(), files.end());
  for (const auto& [time, bytes, path] : files) {
    if (total <= most_bytes_) return;
    fs::remove(path, error), total -= bytes;
  }
}

}  // namespace jax_fattn
