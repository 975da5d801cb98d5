#include "tools/run/enable.h"

#include <filesystem>
#include <fstream>

#include "tools/child.h"
#include "tools/installation.h"
#include "tools/linkage.h"
#include "tools/output/text.h"

namespace verbshim::tools {
namespace {

namespace fs = std::filesystem;

// Tells our driver file from a package's, which is not ours to change.
constexpr std::string_view kEnabledMark =
    "# Written by verbshim enable; verbshim disable removes it.\n";

// The places in a prefix that decide whether its libibverbs loads the plugin.
struct Prefix {
  fs::path root;
  Libibverbs libibverbs;

  [[nodiscard]] fs::path driver_file() const {
    return fs::path(libibverbs.driver_folder) / "verbshim.driver";
  }
  [[nodiscard]] bool has_our_driver_file() const {
    return contents(driver_file()).starts_with(kEnabledMark);
  }
  // A libibverbs that is used where it was built has no folder for providers.
  [[nodiscard]] fs::path link_folder() const {
    if (!libibverbs.provider_folder.empty()) return libibverbs.provider_folder;
    return fs::path(libibverbs.path).parent_path();
  }
  [[nodiscard]] std::string driver() const {
    return libibverbs.provider_folder.empty() ? link_folder() / "libverbshim" : "verbshim";
  }
};

std::string libibverbs_under(const fs::path& root) {
  std::vector<fs::path> folders{root / "lib", root / "lib64"};
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(root / "lib", error)) {
    if (entry.path().filename().string().find("-linux-") != std::string::npos) {
      folders.push_back(entry);
    }
  }
  for (const fs::path& folder : folders) {
    if (fs::exists(folder / kLibibverbsName, error)) return folder / kLibibverbsName;
  }
  return "";
}

// A prefix that was copied or moved still names its old folders, which are someone else's.
void require_own_folder(const Prefix& prefix, const fs::path& folder) {
  const fs::path relative =
      fs::weakly_canonical(folder).lexically_relative(prefix.root == "/usr" ? "/" : prefix.root);
  if (!relative.empty() && *relative.begin() != "..") return;
  throw std::runtime_error(prefix.libibverbs.path + " reads " + folder.string() +
                           ", which is outside the prefix; use verbshim run -- PROGRAM");
}

std::vector<fs::path> plugin_names_in(const fs::path& folder) {
  std::vector<fs::path> found;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    if (entry.path().filename().string().starts_with(kPluginStem)) found.push_back(entry);
  }
  return found;
}

// An installed plugin's own links are relative.
void remove_our_links(const Prefix& prefix) {
  for (const fs::path& path : plugin_names_in(prefix.link_folder())) {
    if (fs::is_symlink(path) && fs::read_symlink(path).is_absolute()) fs::remove(path);
  }
}

// A plugin that cannot load would draw a warning from libibverbs in every program.
void require_loadable(const Prefix& prefix, const fs::path& plugin) {
  const Libibverbs& libibverbs = prefix.libibverbs;
  if (!fs::exists(plugin.parent_path() / plugin_file(libibverbs.private_abi))) {
    throw std::runtime_error(libibverbs.path + " has private ABI " +
                             std::to_string(libibverbs.private_abi) +
                             ", which this verbshim does not know");
  }
  const std::string unmet = unmet_need(libibverbs.path, libibverbs.path, plugin);
  if (!unmet.empty()) throw std::runtime_error("the plugin cannot load there: " + unmet);
}

void write_driver_file(const Prefix& prefix) {
  std::ofstream file(prefix.driver_file());
  file << kEnabledMark << "driver " << prefix.driver() << '\n' << std::flush;
  if (!file) fail("cannot write " + prefix.driver_file().string(), errno);
  // Whatever the umask, since libibverbs warns each user who cannot read it.
  fs::permissions(prefix.driver_file(), fs::perms::group_read | fs::perms::others_read,
                  fs::perm_options::add);
}

ExitCode switch_on(const Prefix& prefix) {
  const DriverLine line = find_driver_line(prefix.libibverbs.driver_folder);
  if (!line.file.empty() && !prefix.has_our_driver_file()) {
    print_line("The plugin is already enabled by " + line.file + ".");
    return kSuccess;
  }
  if (fs::exists(fs::symlink_status(prefix.driver_file())) && !prefix.has_our_driver_file()) {
    throw std::runtime_error(prefix.driver_file().string() +
                             " does not name the plugin; remove it first");
  }
  const fs::path plugin = own_plugin();
  require_loadable(prefix, plugin);
  remove_our_links(prefix);
  // With a link for each private ABI, the prefix's rdma-core and verbshim can both be upgraded.
  for (const fs::path& name : plugin_names_in(plugin.parent_path())) {
    const fs::path link = prefix.link_folder() / name.filename();
    if (!fs::exists(link)) fs::create_symlink(name, link);
  }
  write_driver_file(prefix);
  print_line("Programs that use " + prefix.libibverbs.path + " now load " + plugin.string() + ".");
  print_line("Before you remove verbshim: verbshim disable " + shell_word(prefix.root));
  return kSuccess;
}

ExitCode switch_off(const Prefix& prefix) {
  if (prefix.has_our_driver_file()) fs::remove(prefix.driver_file());
  const DriverLine line = find_driver_line(prefix.libibverbs.driver_folder);
  if (!line.file.empty()) {
    throw std::runtime_error(line.file +
                             " was not written by verbshim enable; remove it, or its package");
  }
  remove_our_links(prefix);
  print_line("Programs that use " + prefix.libibverbs.path + " do not load the plugin.");
  return kSuccess;
}

ExitCode change_prefix(std::string root, ExitCode (*change)(const Prefix&)) {
  if (const char* active = getenv("CONDA_PREFIX"); root.empty() && active != nullptr) root = active;
  if (root.empty()) {
    print_error("name a prefix, or activate a conda environment (see --help)");
    return kBadUsage;
  }
  const std::string library = libibverbs_under(root);
  if (library.empty()) {
    print_error(root + " has no libibverbs of its own; verbshim status -- PROGRAM shows which " +
                "one a program uses");
    return kNothingThere;
  }
  const Prefix prefix{fs::canonical(root), inspect_libibverbs(library)};
  if (prefix.libibverbs.private_abi == 0) {
    throw std::runtime_error(library + " is not rdma-core's libibverbs, or cannot be read");
  }
  require_own_folder(prefix, prefix.libibverbs.driver_folder);
  require_own_folder(prefix, prefix.link_folder());
  try {
    return change(prefix);
  } catch (const fs::filesystem_error& error) {
    fail("cannot change " + (error.path2().empty() ? error.path1() : error.path2()).string(),
         error.code().value());
  }
}

}  // namespace

ExitCode enable(const std::string& prefix) { return change_prefix(prefix, switch_on); }
ExitCode disable(const std::string& prefix) { return change_prefix(prefix, switch_off); }

}  // namespace verbshim::tools
