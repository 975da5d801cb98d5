#include "tools/counter_reader.h"

#include <dirent.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <filesystem>
#include <memory>
#include <optional>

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
  void operator()(CounterFile* file) const { munmap(file, sizeof(CounterFile)); }
};
using Mapping = std::unique_ptr<CounterFile, Unmap>;

// `handle` is an O_PATH descriptor, so a pipe or a device put in the file's place is never opened.
Mapping map_if_sound(const Descriptor& handle, const struct stat& status) {
  if (!S_ISREG(status.st_mode) || status.st_size != sizeof(CounterFile)) return nullptr;
  const std::string path = "/proc/self/fd/" + std::to_string(handle.get());
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK), std::nothrow);
  // A file that can shrink could end this process with SIGBUS.
  const int seals = fcntl(file.get(), F_GET_SEALS);
  struct stat sealed {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(file.get(), &sealed) != 0 ||
      sealed.st_size != status.st_size) {
    return nullptr;
  }
  void* memory = mmap(nullptr, sizeof(CounterFile), PROT_READ, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) return nullptr;
  Mapping mapping(static_cast<CounterFile*>(memory));
  const bool ours =
      mapping->magic == CounterFile::kMagic && mapping->version == CounterFile::kVersion;
  return ours ? std::move(mapping) : nullptr;
}

void add(const Counters& counters, DeviceCounters& sum) {
  for (size_t i = 0; i < sum.values.size(); ++i) {
    sum.values[i] += (counters.*kCounterFields[i].member).get();
  }
}

std::vector<DeviceCounters> sum_by_device(const CounterFile& file) {
  std::vector<DeviceCounters> sums;
  for (const CounterFile::Device& device : file.devices) {
    std::string name(device.name.begin(), device.name.end());
    name.resize(std::min(name.find('\0'), name.size()));
    if (name.empty()) break;
    sums.push_back({name});
    add(device.retired, sums.back());
  }
  for (size_t place = 0; place < CounterFile::kEngines; ++place) {
    const size_t owner = file.owners[place];
    if (owner != 0 && owner <= sums.size()) add(file.engines[place], sums[owner - 1]);
  }
  return sums;
}

// Gives up on a steady picture after a while: the writer may be stopped in the middle of a change.
std::vector<DeviceCounters> snapshot(const CounterFile& file) {
  constexpr int kAttempts = 100;
  for (int attempt = 1;; ++attempt) {
    const uint32_t generation = file.generation;
    std::vector<DeviceCounters> sums = sum_by_device(file);
    if ((generation % 2 == 0 && generation == file.generation) || attempt == kAttempts) return sums;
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
      for (DeviceCounters& sum : snapshot(*file)) counters.devices.push_back(std::move(sum));
      counters.unlisted += file->unlisted;
    } else {
      counters.has_foreign_file = true;
    }
  }
  if (!seen.empty()) counters.program = program_of(process);
  return counters;
}

}  // namespace verbshim::tools
