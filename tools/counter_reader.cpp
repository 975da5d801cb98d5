#include "tools/counter_reader.h"

#include <dirent.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <filesystem>
#include <memory>
#include <sstream>

#include "common/descriptor.h"

namespace verbshim::tools {
namespace {

// The numeric names in a folder, in order. Nothing, with errno set, if it cannot be read.
std::optional<std::vector<int>> numbered_entries(const std::string& path) {
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir(path.c_str()), closedir);
  if (!folder) return std::nullopt;
  std::vector<int> numbers;
  while (const dirent* entry = readdir(folder.get())) {
    int number = 0;
    const char* end = entry->d_name + strlen(entry->d_name);
    if (std::from_chars(entry->d_name, end, number).ptr == end) numbers.push_back(number);
  }
  std::sort(numbers.begin(), numbers.end());
  return numbers;
}

bool names_counter_file(const std::string& link) {
  std::error_code error;
  return std::filesystem::read_symlink(link, error) ==
         std::string("/memfd:") + kCounterFileName + " (deleted)";
}

struct Unmap {
  size_t size;
  void operator()(CounterTable* file) const { munmap(file, size); }
};
// From version 2 on, it is a whole CounterFile.
using Mapping = std::unique_ptr<CounterTable, Unmap>;

// Zero for a size that no version has.
uint32_t version_of_size(off_t size) {
  if (size == sizeof(CounterTable)) return 1;
  return size == sizeof(CounterFile) ? CounterFile::kVersion : 0;
}

// `handle` is an O_PATH descriptor, so a pipe or a device put in the file's place is never opened.
Mapping map_if_sound(const Descriptor& handle, const struct stat& status) {
  const uint32_t version = version_of_size(status.st_size);
  if (!S_ISREG(status.st_mode) || version == 0) return nullptr;
  const std::string path = "/proc/self/fd/" + std::to_string(handle.get());
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK), std::nothrow);
  // A file that can shrink could end this process with SIGBUS.
  const int seals = fcntl(file.get(), F_GET_SEALS);
  struct stat sealed {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(file.get(), &sealed) != 0 ||
      sealed.st_size != status.st_size) {
    return nullptr;
  }
  const auto size = static_cast<size_t>(status.st_size);
  void* memory = mmap(nullptr, size, PROT_READ, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) return nullptr;
  Mapping mapping(static_cast<CounterTable*>(memory), Unmap{size});
  const bool ours = mapping->magic == CounterFile::kMagic && mapping->version == version;
  return ours ? std::move(mapping) : nullptr;
}

template <typename Characters>
std::string text_of(const Characters& characters) {
  const std::string text(characters.begin(), characters.end());
  return text.substr(0, text.find('\0'));
}

void add(const Counters& counters, uint32_t version, DeviceCounters& sum) {
  for (size_t i = 0; i < sum.values.size(); ++i) {
    if (kCounterFields[i].since_version > version) continue;
    sum.values[i] = sum.values[i].value_or(0) + (counters.*kCounterFields[i].member).get();
  }
}

std::vector<DeviceCounters> sum_by_device(const CounterTable& file, uint32_t version) {
  std::vector<DeviceCounters> sums;
  for (const CounterTable::Device& device : file.devices) {
    const std::string name = text_of(device.name);
    if (name.empty()) break;
    sums.push_back({name});
    add(device.retired, version, sums.back());
  }
  for (size_t place = 0; place < CounterTable::kEngines; ++place) {
    const size_t owner = file.owners[place];
    if (owner != 0 && owner <= sums.size()) add(file.engines[place], version, sums[owner - 1]);
  }
  return sums;
}

void add_paths(const PathTable& table, std::vector<DeviceCounters>& devices) {
  const size_t count = std::min<size_t>(table.count, PathTable::kPaths);
  // The process may change an entry between a check and its use, so this works on a copy.
  const std::vector<PathTable::Entry> entries(table.entries.begin(), table.entries.begin() + count);
  for (const PathTable::Entry& entry : entries) {
    if (entry.owner_device >= devices.size()) continue;
    devices[entry.owner_device].paths.push_back({entry.peer, entry.remote, text_of(entry.device)});
  }
}

// Stops at the first record that it does not know.
std::vector<LoadedSettings> parse_records(const SettingsTable& table) {
  std::istringstream text(
      std::string(table.text.data(), std::min<size_t>(table.length, table.text.size())));
  const auto next = [&] {
    std::string field;
    std::getline(text, field, '\0');
    return field;
  };
  std::vector<LoadedSettings> devices;
  for (;;) {
    const std::string tag = next();
    if (tag == SettingsTable::kDevice) {
      devices.push_back({next(), next(), {}, {}});
    } else if (tag == SettingsTable::kSetting && !devices.empty()) {
      devices.back().settings.push_back({next(), next(), next()});
    } else if (tag == SettingsTable::kProblem && !devices.empty()) {
      devices.back().problems.push_back(next());
    } else {
      return devices;
    }
  }
}

void add_file(const CounterTable& start, uint32_t version, ProcessCounters& process) {
  std::vector<DeviceCounters> devices = sum_by_device(start, version);
  process.unlisted += start.unlisted;
  if (version == 1) {
    process.has_older_plugin = true;
  } else {
    const auto& file = static_cast<const CounterFile&>(start);
    add_paths(file.paths, devices);
    process.unlisted_paths += file.paths.unlisted;
    std::ranges::move(parse_records(file.settings), std::back_inserter(process.settings));
    process.unlisted_settings += file.settings.unlisted;
  }
  std::ranges::move(devices, std::back_inserter(process.devices));
}

// Gives up on a steady picture after a while: the writer may be stopped in the middle of a change.
ProcessCounters with_snapshot(const ProcessCounters& before, const CounterTable& file,
                              uint32_t version) {
  constexpr int kAttempts = 100;
  for (int attempt = 1;; ++attempt) {
    const uint32_t generation = file.generation;
    ProcessCounters process = before;
    add_file(file, version, process);
    // Paths and settings are plain bytes, whose reads must not pass the check below. The sanitizer
    // knows no fences, and cannot see a writer in another mapping anyway.
#ifndef __SANITIZE_THREAD__
    std::atomic_thread_fence(std::memory_order_acquire);
#endif
    if ((generation % 2 == 0 && generation == file.generation) || attempt == kAttempts) {
      return process;
    }
    usleep(100);
  }
}

std::string program_of(const std::string& process) {
  std::string command(4096, '\0');
  const Descriptor file(open((process + "/cmdline").c_str(), O_RDONLY | O_CLOEXEC), std::nothrow);
  if (read(file.get(), command.data(), command.size() - 1) <= 0) return "?";
  command.resize(command.find('\0'));
  return command.substr(command.rfind('/') + 1, 64);
}

}  // namespace

std::vector<int> list_processes() { return numbered_entries("/proc").value_or(std::vector<int>{}); }

ProcessCounters read_counters(int pid) {
  // A process has one file for each copy of the plugin in it.
  constexpr size_t kMaxFiles = 4;
  const std::string process = "/proc/" + std::to_string(pid);
  ProcessCounters counters;
  counters.pid = pid;
  const auto descriptors = numbered_entries(process + "/fd");
  if (!descriptors) {
    counters.access =
        errno == EACCES ? ProcessCounters::Access::denied : ProcessCounters::Access::no_process;
    return counters;
  }
  std::vector<ino_t> seen;
  for (const int number : *descriptors) {
    const std::string link = process + "/fd/" + std::to_string(number);
    if (seen.size() == kMaxFiles || !names_counter_file(link)) continue;
    const Descriptor handle(open(link.c_str(), O_PATH | O_CLOEXEC), std::nothrow);
    struct stat status {};
    if (fstat(handle.get(), &status) != 0) continue;
    if (std::find(seen.begin(), seen.end(), status.st_ino) != seen.end()) continue;
    seen.push_back(status.st_ino);
    if (const Mapping file = map_if_sound(handle, status)) {
      counters = with_snapshot(counters, *file, version_of_size(status.st_size));
    } else {
      counters.has_foreign_file = true;
    }
  }
  if (!seen.empty()) counters.program = program_of(process);
  return counters;
}

}  // namespace verbshim::tools
