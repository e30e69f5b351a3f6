// The cache of compiled kernels: whatever happens to its files, it gives the right value or none.
#include "xla_ffi/runtime/disk_cache.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <vector>

#include "tests/native/expect.h"

namespace jax_fattn {
namespace {

namespace fs = std::filesystem;

const std::string kValue = std::string("binary\0", 7) + std::string(100000, 'x');

std::vector<fs::path> Files(const fs::path& folder) { return {fs::directory_iterator(folder), {}}; }

template <typename Body>
void InProcesses(int count, const Body& body) {
  for (int i = 0; i < count; ++i) {
    if (fork() == 0) body(), _exit(0);
  }
  for (int i = 0, status; i < count; ++i) EXPECT(wait(&status) > 0 && status == 0);
}

void KeepsEachKeyApart(const fs::path& folder) {
  const DiskCache cache(folder / "not/yet/made");
  EXPECT(!cache.Read("a"));
  cache.Write("a", kValue), cache.Write("b", "other");
  EXPECT(cache.Read("a") == kValue && cache.Read("b") == "other" && !cache.Read("c"));
}

void DamageIsAMissAndIsMended(const fs::path& folder) {
  const DiskCache cache(folder);
  cache.Write("key", kValue);
  const fs::path file = Files(folder).at(0);
  const int whole = fs::file_size(file);
  for (int size : {0, 2, 3, 19, whole / 2, whole - 1, whole + 1}) {
    fs::resize_file(file, size);
    EXPECT(!cache.Read("key"));
    cache.Write("key", kValue);
    EXPECT(cache.Read("key") == kValue);
  }
  for (int place : {0, 10, 19, whole / 2, whole - 1}) {
    std::fstream(file).seekp(place).put('?');
    EXPECT(!cache.Read("key"));
    cache.Write("key", kValue);
  }
  fs::remove(file), fs::create_directories(file / "in the way");
  cache.Write("key", kValue);
  EXPECT(!cache.Read("key") && Files(folder).size() == 1);
}

void TheLeastRecentlyUsedGoFirst(const fs::path& folder) {
  const DiskCache cache(folder, 3.5 * kValue.size());
  for (const char* key : {"a", "b", "c"}) cache.Write(key, kValue), usleep(20000);
  std::ofstream(folder / "0123456789abcdef") << kValue << kValue;
  EXPECT(cache.Read("a"));
  cache.Write("d", kValue);
  EXPECT(cache.Read("a") && !cache.Read("b") && cache.Read("c") && cache.Read("d"));
  EXPECT(fs::exists(folder / "0123456789abcdef") && Files(folder).size() == 4);
}

void AFolderThatCannotBeWrittenKeepsNothing(const fs::path& folder) {
  fs::create_directories(folder);
  std::ofstream(folder / "file").put('x');
  for (const fs::path& path : {folder / "file/below", fs::path()}) {
    DiskCache(path).Write("key", kValue);
    EXPECT(!DiskCache(path).Read("key"));
  }
}

void AFullDiskLeavesNoFile(const fs::path& folder) {
  InProcesses(1, [&] {
    const rlimit little{1000, 1000};
    signal(SIGXFSZ, SIG_IGN), setrlimit(RLIMIT_FSIZE, &little);
    DiskCache(folder).Write("key", kValue);
  });
  EXPECT(Files(folder).empty());
}

void OthersMayReadWhatTheUmaskLetsThem(const fs::path& folder) {
  for (const mode_t mask : {022, 002, 077}) {
    const fs::path own = folder / std::to_string(mask);
    InProcesses(1, [&] { umask(mask), DiskCache(own).Write("key", kValue); });
    EXPECT(fs::status(own).permissions() == fs::perms(0777 & ~mask));
    EXPECT(fs::status(Files(own).at(0)).permissions() == fs::perms(0666 & ~mask));
  }
}

void ProcessesNeverSeeAPartOfAFile(const fs::path& folder) {
  const DiskCache cache(folder);
  InProcesses(8, [&] {
    for (int round = 0; round < 50; ++round) {
      cache.Write("key", kValue);
      EXPECT(cache.Read("key") == kValue);
    }
  });
  EXPECT(Files(folder).size() == 1);
}

}  // namespace
}  // namespace jax_fattn

int main() {
  using namespace jax_fattn;
  std::string root = fs::temp_directory_path() / "disk_cache_test.XXXXXX";
  EXPECT(mkdtemp(root.data()));
  KeepsEachKeyApart(root + "/apart");
  DamageIsAMissAndIsMended(root + "/damage");
  AFolderThatCannotBeWrittenKeepsNothing(root + "/unwritable");
  TheLeastRecentlyUsedGoFirst(root + "/bounded");
  AFullDiskLeavesNoFile(root + "/full");
  OthersMayReadWhatTheUmaskLetsThem(root + "/modes");
  ProcessesNeverSeeAPartOfAFile(root + "/shared");
  fs::remove_all(root);
}
