#include "tools/run/run.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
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

void preload(const std::filesystem::path& library) {
  if (access(library.c_str(), R_OK) != 0) {
    throw std::runtime_error("cannot read " + library.string() + "; install verbshim again");
  }
  if (library.string().find(' ') == std::string::npos) return append_to_list("LD_PRELOAD", library);
  // A space ends an entry of LD_PRELOAD, but not one of LD_LIBRARY_PATH.
  append_to_list("LD_LIBRARY_PATH", library.parent_path());
  append_to_list("LD_PRELOAD", library.filename());
}

// libibverbs loads the drivers of the environment before those of its driver files, so this copy of
// the plugin wins over an installed one. The preloaded library serves where it loads no driver.
void offer_plugin(const std::filesystem::path& folder) {
  if (folder.string().find_first_of(":;") != std::string::npos) {
    throw std::runtime_error("cannot use the plugin in " + folder.string() +
                             ": the loader takes no : or ; in a path");
  }
  append_to_list(drivers_variable(), folder / "libverbshim");
  preload(folder / VERBSHIM_PRELOAD_FILE);
}

}  // namespace

ExitCode run(const RunRequest& request) {
  try {
    for (const auto& [name, value] : request.variables) setenv(name.c_str(), value.c_str(), 1);
    use_own_settings_file();
    offer_plugin(std::filesystem::path(own_plugin()).parent_path());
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
