#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "common/descriptor.h"
#include "common/log.h"
#include "common/settings/counter_file.h"
#include "common/settings/plugin_settings.h"

namespace verbshim {
namespace {

using settings::CounterFile;

// Returns a descriptor, or -1 and errno.
int create_memory_file() {
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < sizeof(CounterFile)) {
    errno = EFBIG;  // ftruncate would raise SIGXFSZ.
    return -1;
  }
  const Descriptor file(memfd_create(settings::kCounterFileName, MFD_CLOEXEC | MFD_ALLOW_SEALING),
                        std::nothrow);
  if (!file || fchmod(file.get(), S_IRUSR) != 0 ||
      ftruncate(file.get(), sizeof(CounterFile)) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return -1;
  }
  // In a program that closed its standard streams, the file must not become one of them.
  return fcntl(file.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
}

// One process's counters. It is never destroyed: engines may still count while the process exits.
class Publisher {
 public:
  Counters& acquire(const char* device) {
    const std::lock_guard guard(lock_);
    if (file_.load() == nullptr) open_file();
    CounterFile* file = file_.load();
    Lease lease{.device = file != nullptr ? device_index(*file, device) : CounterFile::kDevices};
    const size_t place = lease.is_listable() ? free_place(*file) : CounterFile::kEngines;
    if (place == CounterFile::kEngines) lease.unlisted = std::make_unique<Counters>();
    Counters& counters = lease.unlisted ? *lease.unlisted : file->engines[place];
    const Lease& kept = leases_.emplace(&counters, std::move(lease)).first->second;
    if (!kept.unlisted) {
      file->owners[place] = static_cast<uint8_t>(kept.device + 1);
    } else if (file != nullptr) {
      ++file->unlisted;
    }
    return counters;
  }

  void release(Counters& counters) noexcept {
    const std::lock_guard guard(lock_);
    const auto lease = leases_.find(&counters);
    if (lease == leases_.end()) return;  // Inherited from the parent process.
    if (CounterFile* file = file_.load()) retire(*file, counters, lease->second);
    leases_.erase(lease);
  }

  // Runs in a forked child, where a thread that is gone may hold the lock. Inherited engines go on
  // counting at the same addresses, but no longer in the parent's file.
  void disown(Publisher* earlier) noexcept {
    earlier_ = earlier;
    CounterFile* file = file_.load();
    if (file == nullptr) return;
    static_cast<void>(mmap(file, sizeof(CounterFile), PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
    // The program may have closed the descriptor and used its number again.
    struct stat now {};
    if (fstat(descriptor_, &now) == 0 && now.st_dev == identity_.st_dev &&
        now.st_ino == identity_.st_ino) {
      close(descriptor_);
    }
  }

 private:
  struct Lease {
    size_t device;
    std::unique_ptr<Counters> unlisted = nullptr;  // Set if the file has no place for them.

    [[nodiscard]] bool is_listable() const { return device < CounterFile::kDevices; }
  };

  void open_file() {
    if (std::exchange(tried_, true)) return;
    const int saved_errno = errno;
    Descriptor descriptor(create_memory_file(), std::nothrow);
    void* memory = MAP_FAILED;
    if (descriptor && fstat(descriptor.get(), &identity_) == 0) {
      memory = mmap(nullptr, sizeof(CounterFile), PROT_READ | PROT_WRITE, MAP_SHARED,
                    descriptor.get(), 0);
    }
    if (memory == MAP_FAILED) {
      log(LogLevel::info, "verbshim stats will not show this program: %m");
    } else {
      auto* file = static_cast<CounterFile*>(memory);
      file->version = CounterFile::kVersion;
      file->magic = CounterFile::kMagic;
      descriptor_ = descriptor.release();
      file_ = file;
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

  static size_t free_place(const CounterFile& file) {
    return std::find(file.owners.begin(), file.owners.end(), 0) - file.owners.begin();
  }

  static void retire(CounterFile& file, Counters& counters, const Lease& lease) noexcept {
    ++file.generation;
    for (const auto& field : settings::kCounterFields) {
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

  std::mutex lock_;  // Guards all below, and all of the file but live engines' counters.
  bool tried_ = false;
  std::atomic<CounterFile*> file_ = nullptr;  // Atomic for disown(), which takes no lock.
  int descriptor_ = -1;
  struct stat identity_ {};
  std::vector<std::string> devices_;
  std::map<const Counters*, Lease> leases_;
  Publisher* earlier_ = nullptr;  // Keeps the ancestors' publishers reachable for leak checkers.
};

class Store final : public CounterStore {
 public:
  Counters& acquire(const char* device) override {
    Publisher* publisher = current_.load();
    if (publisher == nullptr) {
      pthread_once(&fork_handler_, [] { pthread_atfork(nullptr, nullptr, after_fork); });
      auto fresh = std::make_unique<Publisher>();
      if (current_.compare_exchange_strong(publisher, fresh.get())) publisher = fresh.release();
    }
    return publisher->acquire(device);
  }

  void release(Counters& counters) noexcept override {
    if (Publisher* publisher = current_.load()) publisher->release(counters);
  }

 private:
  static void after_fork() noexcept {
    if (Publisher* parents = current_.exchange(nullptr)) {
      parents->disown(std::exchange(inherited_, parents));
    }
  }

  static inline pthread_once_t fork_handler_ = PTHREAD_ONCE_INIT;
  static inline std::atomic<Publisher*> current_ = nullptr;
  static inline Publisher* inherited_ = nullptr;
};

}  // namespace

CounterStore& published_counters() {
  static constinit Store store;
  return store;
}

}  // namespace verbshim
