#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "common/counter_file.h"
#include "common/descriptor.h"
#include "common/loaded_settings.h"
#include "common/lock.h"
#include "common/log.h"

namespace verbshim {
namespace {

// Returns a descriptor, or -1 and errno.
int create_memory_file() {
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < sizeof(CounterFile)) {
    errno = EFBIG;  // ftruncate would raise SIGXFSZ.
    return -1;
  }
  const Descriptor file(memfd_create(kCounterFileName, MFD_CLOEXEC | MFD_ALLOW_SEALING),
                        std::nothrow);
  if (!file || fchmod(file.get(), S_IRUSR) != 0 ||
      ftruncate(file.get(), sizeof(CounterFile)) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return -1;
  }
  // In a program that closed its standard streams, the file must not become one of them.
  return fcntl(file.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
}

std::string records_of(const LoadedSettings& loaded) {
  std::string text;
  const auto add = [&](std::initializer_list<std::string_view> fields) {
    for (const std::string_view field : fields) text.append(field).push_back('\0');
  };
  add({SettingsTable::kDevice, loaded.device, loaded.file});
  for (const auto& [key, value, origin] : loaded.settings) {
    add({SettingsTable::kSetting, key, value, origin});
  }
  for (const std::string& problem : loaded.problems) add({SettingsTable::kProblem, problem});
  return text;
}

// Owns the process's counter file, and the counters that have no room in it.
class Publisher {
 public:
  Counters& acquire(const char* device) {
    const Guard guard(lock_);
    if (file_ == nullptr && leases_.empty()) open_file();
    CounterFile* file = file_;
    Lease lease{.device = file != nullptr ? device_index(*file, device) : CounterFile::kDevices};
    lease.number = ++last_lease_;
    const size_t index = lease.is_listable() ? free_index(*file) : CounterFile::kEngines;
    if (index == CounterFile::kEngines) lease.unlisted = std::make_unique<Counters>();
    Counters& counters = lease.unlisted ? *lease.unlisted : file->engines[index];
    const Lease& kept = leases_.emplace(&counters, std::move(lease)).first->second;
    if (!kept.unlisted) {
      file->owners[index] = static_cast<uint8_t>(kept.device + 1);
    } else if (file != nullptr) {
      ++file->unlisted;
    }
    return counters;
  }

  void release(Counters& counters) noexcept {
    const Guard guard(lock_);
    const auto lease = leases_.find(&counters);
    if (lease == leases_.end()) return;  // Inherited from the parent process.
    if (file_ != nullptr) {
      replace_paths(*file_, lease->second, {});
      retire(*file_, counters, lease->second);
    }
    leases_.erase(lease);
  }

  void publish(const Counters& owner, std::span<const PeerPath> paths) noexcept {
    const Guard guard(lock_);
    const auto lease = leases_.find(&owner);
    if (lease == leases_.end() || file_ == nullptr) return;
    replace_paths(*file_, lease->second, paths);
  }

  // Returns whether the device had other records.
  bool publish(const std::string& device, std::string records) {
    const Guard guard(lock_);
    if (file_ == nullptr && leases_.empty()) open_file();
    std::string& known = settings_[device];
    if (known == records) return false;
    known.swap(records);
    if (file_ != nullptr) write_settings(*file_);
    return !records.empty();
  }

 private:
  // Runs in a forked child. Inherited engines go on counting at the same addresses, but no longer
  // in the parent's file.
  static void disown() noexcept {
    const Publisher* parents = with_file_.exchange(nullptr);
    if (parents == nullptr) return;
    static_cast<void>(mmap(parents->file_, sizeof(CounterFile), PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
    // The program may have closed the descriptor and used its number again.
    struct stat now {};
    if (fstat(parents->descriptor_, &now) == 0 && now.st_dev == parents->identity_.st_dev &&
        now.st_ino == parents->identity_.st_ino) {
      close(parents->descriptor_);
    }
  }

  struct Lease {
    size_t device;
    std::unique_ptr<Counters> unlisted = nullptr;  // Set if the file has no place for them.
    uint64_t number = 0;
    size_t listed_paths = 0;
    size_t unlisted_paths = 0;

    [[nodiscard]] bool is_listable() const { return device < CounterFile::kDevices; }
  };

  // Only while there is no lease, since each of them is accounted for in the file.
  void open_file() {
    const NoCancel no_cancel;
    [[maybe_unused]] static const int installed = pthread_atfork(nullptr, nullptr, disown);
    const int saved_errno = errno;
    Descriptor descriptor(create_memory_file(), std::nothrow);
    void* memory = MAP_FAILED;
    if (descriptor && fstat(descriptor.get(), &identity_) == 0) {
      memory = mmap(nullptr, sizeof(CounterFile), PROT_READ | PROT_WRITE, MAP_SHARED,
                    descriptor.get(), 0);
    }
    if (memory == MAP_FAILED) {
      log(LogLevel::info, "the verbshim command will not see this program: no memory file: %m");
    } else {
      file_ = static_cast<CounterFile*>(memory);
      file_->version = CounterFile::kVersion;
      file_->magic = CounterFile::kMagic;
      descriptor_ = descriptor.release();
      with_file_ = this;
      write_settings(*file_);
    }
    errno = saved_errno;
  }

  size_t device_index(CounterFile& file, const std::string& name) {
    const size_t index = std::find(devices_.begin(), devices_.end(), name) - devices_.begin();
    if (index < devices_.size() || index == CounterFile::kDevices) return index;
    devices_.push_back(name);
    auto& shown = file.devices[index].name;
    ++file.generation;
    std::copy_n(name.begin(), std::min(name.size(), shown.size()), shown.begin());
    ++file.generation;
    return index;
  }

  static size_t free_index(const CounterFile& file) {
    return std::find(file.owners.begin(), file.owners.end(), 0) - file.owners.begin();
  }

  void write_settings(CounterFile& file) const {
    SettingsTable& table = file.settings;
    size_t length = 0;
    uint32_t unlisted = 0;
    ++file.generation;
    for (const auto& [device, records] : settings_) {
      if (records.size() <= table.text.size() - length) {
        length += records.copy(table.text.data() + length, records.size());
      } else {
        ++unlisted;
      }
    }
    table.length = static_cast<uint32_t>(length);
    table.unlisted = unlisted;
    ++file.generation;
  }

  static void replace_paths(CounterFile& file, Lease& lease,
                            std::span<const PeerPath> paths) noexcept {
    if (paths.empty() && lease.listed_paths + lease.unlisted_paths == 0) return;
    PathTable& table = file.paths;
    ++file.generation;
    auto* end = std::remove_if(table.entries.begin(), table.entries.begin() + table.count,
                               [&](const auto& entry) { return entry.owner == lease.number; });
    const size_t room = lease.is_listable() ? static_cast<size_t>(table.entries.end() - end) : 0;
    lease.listed_paths = std::min(paths.size(), room);
    for (const PeerPath& path : paths.first(lease.listed_paths)) {
      *end = {lease.number, lease.device, path.peer, path.remote, {}};
      path.device.copy(end->device.data(), end->device.size());
      ++end;
    }
    table.count = static_cast<uint32_t>(end - table.entries.begin());
    table.unlisted -= static_cast<uint32_t>(lease.unlisted_paths);
    lease.unlisted_paths = paths.size() - lease.listed_paths;
    table.unlisted += static_cast<uint32_t>(lease.unlisted_paths);
    ++file.generation;
  }

  static void retire(CounterFile& file, Counters& counters, const Lease& lease) noexcept {
    ++file.generation;
    for (const auto& field : kCounterFields) {
      Counter& counter = counters.*field.member;
      if (field.is_total && lease.is_listable()) {
        (file.devices[lease.device].retired.*field.member).add(counter.get());
      }
      counter.set(0);
    }
    if (lease.unlisted) {
      --file.unlisted;
    } else {
      file.owners[&counters - file.engines.data()] = 0;
    }
    ++file.generation;
  }

  static inline std::atomic<const Publisher*> with_file_ = nullptr;
  Lock lock_;  // Guards all below, and all of the file but live engines' counters.
  uint64_t last_lease_ = 0;
  CounterFile* file_ = nullptr;
  int descriptor_ = -1;
  struct stat identity_ {};
  std::vector<std::string> devices_;
  std::map<const Counters*, Lease> leases_;
  std::map<std::string, std::string> settings_;  // Each device's records.
};

}  // namespace

Counters& acquire_counters(const char* device) {
  return process_instance<Publisher>().acquire(device);
}

void release_counters(Counters& counters) noexcept {
  process_instance<Publisher>().release(counters);
}

void publish_paths(const Counters& owner, std::span<const PeerPath> paths) noexcept {
  attempt([&] { process_instance<Publisher>().publish(owner, paths); });
}

bool publish_settings(const LoadedSettings& loaded) {
  return process_instance<Publisher>().publish(loaded.device, records_of(loaded));
}

}  // namespace verbshim
