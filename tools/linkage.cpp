#include "tools/linkage.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/auxv.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>

#include "common/settings/values.h"
#include "tools/child.h"
#include "tools/installation.h"

namespace verbshim::tools {
namespace {

namespace fs = std::filesystem;

// Holds the caller's LD_PRELOAD across a restart.
constexpr const char* kCallersPreload = "_VERBSHIM_CALLERS_PRELOAD";
// As many as the kernel follows.
constexpr int kMaxInterpreters = 5;

bool has_restarted = false;

std::string variable(const char* name) {
  const char* value = getenv(name);
  return value != nullptr ? value : "";
}

// LD_PRELOAD cannot hold a path with a space, so the folder is named by a descriptor, which stays
// open for the program that is started next.
void add_preload(const fs::path& library) {
  std::string entry = library;
  if (entry.find_first_of(" :") != std::string::npos) {
    const int folder = open(library.parent_path().c_str(), O_PATH);
    if (folder < 0) fail("cannot open " + library.parent_path().string(), errno);
    entry = "/proc/self/fd/" + std::to_string(folder) + "/" + library.filename().string();
  }
  setenv("LD_PRELOAD", (variable("LD_PRELOAD") + " " + entry).c_str(), 1);
}

std::vector<char*> argument_list(Words& words) {
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  return arguments;
}

// Returns its exit status, or -1 if a signal ended it.
int run_loader(Words words) {
  Dl_info loader{};
  if (dladdr(reinterpret_cast<void*>(getauxval(AT_BASE)), &loader) == 0) {
    throw std::runtime_error("cannot find the dynamic loader");
  }
  words.insert(words.begin(), loader.dli_fname);
  pid_t pid = 0;
  const int error =
      posix_spawn(&pid, loader.dli_fname, nullptr, nullptr, argument_list(words).data(), environ);
  if (error != 0) fail("cannot run " + words[0], error);
  int status = 0;
  if (waitpid(pid, &status, 0) < 0) fail("waitpid", errno);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

struct LoaderTrace {
  bool is_dynamic = false;
  std::vector<fs::path> libraries;
  Words complaints;

  // The first library whose file name starts so, or an empty string.
  [[nodiscard]] std::string find(std::string_view start) const {
    const auto found = std::ranges::find_if(libraries, [&](const fs::path& library) {
      return library.filename().string().starts_with(start);
    });
    return found != libraries.end() ? *found : "";
  }
};

// Asks the loader as ldd(1) does. That script itself would load the preloaded libraries.
LoaderTrace trace_libraries(const std::string& binary, const Words& preloads) {
  const ChildResult child = in_child([&] {
    constexpr int kSharedLibrary = 2;
    const int verdict = run_loader({"--verify", binary});
    if (verdict != 0 && verdict != kSharedLibrary) return Words{};
    for (const std::string& library : preloads) add_preload(library);
    setenv("LD_TRACE_LOADED_OBJECTS", "1", 1);
    run_loader({binary});
    return Words{"dynamic"};
  });
  if (!child.error.empty())
    throw std::runtime_error("cannot examine " + binary + ": " + child.error);
  LoaderTrace trace;
  for (const std::string& line : child.log) {
    // A library is "NAME => PATH (ADDRESS)" or "PATH (ADDRESS)".
    const size_t address = line.rfind(" (0x");
    const size_t arrow = line.find(" => ");
    const size_t start = arrow != line.npos ? arrow + 4 : line.find_first_not_of(" \t");
    if (address != line.npos) {
      trace.libraries.emplace_back(line.substr(start, address - start));
    } else if (line.find("not found") != line.npos) {
      trace.complaints.emplace_back(settings::trim(line));
    }
  }
  trace.is_dynamic = !child.answer.empty() && !trace.libraries.empty();
  return trace;
}

// The program that a script's first line names, or an empty string.
std::string interpreter_of(const std::string& script) {
  std::array<char, 256> start{};
  std::ifstream(script).getline(start.data(), start.size());
  const std::string_view line = start.data();
  if (!line.starts_with("#!")) return "";
  const auto words = settings::split(line.substr(2), " \t\r");
  const auto named = std::ranges::find_if(words, [](std::string_view word) {
    return !word.ends_with("/env") && !word.starts_with('-') && word.find('=') == word.npos;
  });
  if (named == words.end()) return "";
  std::string found = find_program(std::string(*named));
  if (found.empty()) {
    throw std::runtime_error(script + " needs " + std::string(*named) + ", which is not there");
  }
  return found;
}

// A vendor's library is also a provider, as libmlx5.so.1 is libmlx5-rdmav34.so.
Words vendors_among(const std::vector<fs::path>& libraries, const Libibverbs& libibverbs) {
  const std::string suffix = "-rdmav" + std::to_string(libibverbs.private_abi) + ".so";
  const fs::path folder = libibverbs.provider_folder;
  Words vendors;
  for (const fs::path& library : libraries) {
    const std::string name = library.filename();
    const fs::path provider = folder / (name.substr(0, name.find(".so")) + suffix);
    std::error_code error;
    if (fs::exists(provider, error)) vendors.push_back(library);
  }
  return vendors;
}

}  // namespace

std::string find_program(const std::string& name) {
  std::error_code error;
  if (name.find('/') != std::string::npos) return fs::is_regular_file(name, error) ? name : "";
  const std::string search_path = variable("PATH");
  for (const std::string_view folder : settings::split(search_path, ":")) {
    const fs::path path = fs::path(folder) / name;
    if (fs::is_regular_file(path, error) && access(path.c_str(), X_OK) == 0) return path;
  }
  return "";
}

Linkage examine_linkage(const std::string& program) {
  Linkage linkage;
  std::string binary = program;
  for (int i = 0; i <= kMaxInterpreters && !binary.empty(); ++i) {
    if (access(binary.c_str(), R_OK) != 0) fail("cannot read " + binary, errno);
    // The loader takes $ORIGIN from the path that it is given, and the kernel from the real one.
    linkage.binary = fs::canonical(binary);
    binary = interpreter_of(binary);
  }
  const LoaderTrace trace = trace_libraries(linkage.binary, {});
  if (!trace.is_dynamic) return linkage;

  using Kind = Linkage::Kind;
  if (linkage.libibverbs = trace.find(kLibibverbsName); !linkage.libibverbs.empty()) {
    linkage.kind = Kind::linked;
    linkage.vendors = vendors_among(trace.libraries, inspect_libibverbs(linkage.libibverbs));
  } else if (linkage.libibverbs = trace.find("libibverbs-"); !linkage.libibverbs.empty()) {
    linkage.kind = Kind::renamed;
  } else {
    // The loader looks for a preloaded library where dlopen() in the program would.
    linkage.libibverbs = trace_libraries(linkage.binary, {kLibibverbsName}).find(kLibibverbsName);
    linkage.kind = linkage.libibverbs.empty() ? Kind::not_found : Kind::at_run_time;
  }
  return linkage;
}

std::string unmet_need(const std::string& binary, const std::string& libibverbs,
                       const std::string& plugin) {
  const Words with = trace_libraries(binary, {libibverbs, plugin}).complaints;
  if (with.empty()) return "";
  const Words without = trace_libraries(binary, {libibverbs}).complaints;
  for (const std::string& complaint : with) {
    if (std::ranges::find(without, complaint) != without.end()) continue;
    const std::string speaker = binary + ": ";
    return complaint.substr(complaint.starts_with(speaker) ? speaker.size() : 0);
  }
  return "";
}

void restart_with(const Linkage& linkage) {
  const bool has_its_libibverbs = fs::equivalent(find_libibverbs().path, linkage.libibverbs);
  if (has_restarted && !has_its_libibverbs) {
    throw std::runtime_error("cannot load " + linkage.libibverbs);
  }
  if (has_restarted || (has_its_libibverbs && linkage.vendors.empty())) return;

  setenv(kCallersPreload, variable("LD_PRELOAD").c_str(), 1);
  add_preload(linkage.libibverbs);
  for (const std::string& vendor : linkage.vendors) add_preload(vendor);
  Words words;
  std::ifstream command_line("/proc/self/cmdline");
  for (std::string word; std::getline(command_line, word, '\0');) words.push_back(word);
  execv("/proc/self/exe", argument_list(words).data());
  fail("cannot start again", errno);
}

void resume_after_restart() {
  has_restarted = getenv(kCallersPreload) != nullptr;
  if (!has_restarted) return;
  setenv("LD_PRELOAD", variable(kCallersPreload).c_str(), 1);
  unsetenv(kCallersPreload);
}

}  // namespace verbshim::tools
