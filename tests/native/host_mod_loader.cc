// Loads host_mod.cc, compiled with the macros of a config's functions.
#include <dlfcn.h>
#include <unistd.h>

#include <fstream>
#include <map>
#include <mutex>

#include "tests/native/host_mod.h"

namespace jax_fattn {
namespace {

std::mutex mutex;
std::string command, prefix;
std::map<std::string, const HostMods*> loaded;

const HostMods* Load(const std::string& macros) {
  const std::string path = prefix + std::to_string(std::hash<std::string>()(macros)) + ".so";
  if (access(path.c_str(), F_OK) != 0) {
    const std::string own = path + std::to_string(getpid());
    std::ofstream(own + ".h") << macros;
    if (std::system((command + " -include '" + own + ".h' -o '" + own + "'").c_str()) != 0)
      throw std::runtime_error("the source of a function does not compile");
    std::rename(own.c_str(), path.c_str()), std::remove((own + ".h").c_str());
  }
  return static_cast<const HostMods*>(dlsym(dlopen(path.c_str(), RTLD_NOW), "host_mods"));
}

}  // namespace

const HostMods* HostModsOf(const Config& config) {
  const std::string macros = config.text.substr(0, config.text.find("#define ELEMENT "));
  if (macros.find("_MOD ") == macros.npos) return nullptr;
  const std::lock_guard<std::mutex> lock(mutex);
  const HostMods*& mods = loaded[macros];
  return mods = mods ? mods : Load(macros);
}

extern "C" void set_mod_compiler(const char* new_command, const char* new_prefix) {
  command = new_command, prefix = new_prefix;
}

}  // namespace jax_fattn
