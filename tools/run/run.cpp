#include "tools/run/run.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

#include "tools/installation.h"
#include "tools/output/text.h"

namespace verbshim::tools {
namespace {

// Last, because some preloaded libraries, such as a sanitizer's, have to come first.
void append_to_list(const char* variable, const std::string& item) {
  const char* value = getenv(variable);
  const std::string list = value != nullptr ? value : "";
  if ((":" + list + ":").find(":" + item + ":") != std::string::npos) return;
  setenv(variable, (list.empty() ? item : list + ":" + item).c_str(), 1);
}

void preload(const std::string& plugin) {
  if (plugin.find_first_of(":;") != std::string::npos) {
    throw std::runtime_error("cannot preload " + plugin + ": the loader takes no : or ; in a path");
  }
  if (plugin.find(' ') == std::string::npos) return append_to_list("LD_PRELOAD", plugin);
  // A space ends an entry of LD_PRELOAD, but not one of LD_LIBRARY_PATH.
  const size_t slash = plugin.rfind('/');
  append_to_list("LD_LIBRARY_PATH", plugin.substr(0, slash));
  append_to_list("LD_PRELOAD", plugin.substr(slash + 1));
}

}  // namespace

ExitCode run(const RunRequest& request) {
  try {
    for (const auto& [name, value] : request.variables) setenv(name.c_str(), value.c_str(), 1);
    use_own_settings_file();
    preload(own_plugin());
  } catch (const std::exception& error) {
    print_error(error.what());
    return kCannotPrepare;
  }
  std::vector<std::string> words = request.command;
  std::vector<char*> arguments(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
  execvp(words.at(0).c_str(), arguments.data());
  const int error = errno;
  print_error("cannot run " + words[0] + ": " + strerror(error));
  return error == ENOENT ? kNoSuchProgram : kCannotExecute;
}

}  // namespace verbshim::tools
