// Preloaded, these stand between libibverbs or librdmacm and the kernel.
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <poll.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdarg>
#include <string_view>

#include "tests/models/file.h"

// Each has a name of its own in C++, since the C library's headers declare some as inline.
#define STAND_IN(result, name, ...)                                                  \
  [[gnu::visibility("default")]] result stand_in_for_##name(__VA_ARGS__) asm(#name); \
  result stand_in_for_##name(__VA_ARGS__)
#define NEXT(name) next<stand_in_for_##name>(#name)

namespace model {
namespace {

constexpr std::string_view kDeviceFolder = "/dev/infiniband/";

// Every write() of the process looks here, so it takes no lock.
std::array<std::atomic<File*>, 1 << 16> files;

template <auto kStandIn>
auto next(const char* name) {
  static const auto function = reinterpret_cast<decltype(kStandIn)>(dlsym(RTLD_NEXT, name));
  return function;
}

// A thread that is cancelled inside the model would leave it half changed.
template <class Call>
int locked(Call call) {
  int cancel_state = 0;
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
  std::unique_lock lock(fabric().mutex);
  const int result = call();
  lock.unlock();
  pthread_setcancelstate(cancel_state, nullptr);
  return result;
}

ssize_t answer(int error, size_t success) {
  if (error == 0) return static_cast<ssize_t>(success);
  errno = error;
  return -1;
}

bool is_device(std::string_view path) { return path.starts_with(kDeviceFolder); }

int open_path(const char* path, int flags, va_list rest) {
  const bool has_mode = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
  const mode_t mode = has_mode ? va_arg(rest, mode_t) : 0;
  if (!is_device(path)) return static_cast<int>(syscall(SYS_openat, AT_FDCWD, path, flags, mode));
  const int fd = eventfd(0, EFD_CLOEXEC);
  if (fd < 0) return fd;
  const std::string_view name = path + kDeviceFolder.size();
  if (name == "rdma_cm") return install(fd, open_rdma_cm(fd));
  return install(fd, open_uverbs(fabric().hosts.at(name.back() - '0')));
}

int describe_device(struct stat* status) {
  *status = {};
  status->st_mode = S_IFCHR | 0666;
  status->st_rdev = kDeviceNumber;
  return 0;
}

int stat_path(const char* path, struct stat* status) {
  return is_device(path) ? describe_device(status)
                         : static_cast<int>(syscall(SYS_newfstatat, AT_FDCWD, path, status, 0));
}

int stat_fd(int fd, struct stat* status) {
  return find_file(fd) != nullptr ? describe_device(status)
                                  : static_cast<int>(syscall(SYS_fstat, fd, status));
}

void* map(void* address, size_t length, int protection, int flags, int fd, off_t offset) {
  const File* file = find_file(fd);
  if (file == nullptr || file->doorbells() == nullptr) {
    return reinterpret_cast<void*>(
        syscall(SYS_mmap, address, length, protection, flags, fd, offset));
  }
  void* pages = reinterpret_cast<void*>(
      syscall(SYS_mmap, address, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (pages == MAP_FAILED) return pages;
  const std::lock_guard lock(fabric().mutex);
  trap_doorbells(*file->doorbells(), pages, length, offset);
  return pages;
}

}  // namespace

int install(int fd, std::unique_ptr<File> file) {
  files.at(fd) = file.release();
  return fd;
}

File* find_file(int fd) {
  return static_cast<size_t>(fd) < files.size() ? files[fd].load() : nullptr;
}

#define OPEN(name)                                        \
  STAND_IN(int, name, const char* path, int flags, ...) { \
    va_list rest;                                         \
    va_start(rest, flags);                                \
    const int fd = open_path(path, flags, rest);          \
    va_end(rest);                                         \
    return fd;                                            \
  }
OPEN(open)
OPEN(open64)

// Libraries that were built for an older C library call the last four.
STAND_IN(int, stat, const char* path, struct stat* status) { return stat_path(path, status); }
STAND_IN(int, stat64, const char* path, struct stat* status) { return stat_path(path, status); }
STAND_IN(int, fstat, int fd, struct stat* status) { return stat_fd(fd, status); }
STAND_IN(int, fstat64, int fd, struct stat* status) { return stat_fd(fd, status); }
STAND_IN(int, __xstat, int, const char* path, struct stat* status) {
  return stat_path(path, status);
}
STAND_IN(int, __xstat64, int, const char* path, struct stat* status) {
  return stat_path(path, status);
}
STAND_IN(int, __fxstat, int, int fd, struct stat* status) { return stat_fd(fd, status); }
STAND_IN(int, __fxstat64, int, int fd, struct stat* status) { return stat_fd(fd, status); }

STAND_IN(void*, mmap, void* address, size_t length, int protection, int flags, int fd,
         off_t offset) {
  return map(address, length, protection, flags, fd, offset);
}
STAND_IN(void*, mmap64, void* address, size_t length, int protection, int flags, int fd,
         off_t offset) {
  return map(address, length, protection, flags, fd, offset);
}

STAND_IN(int, close, int fd) {
  if (find_file(fd) != nullptr) {
    locked([fd] {
      delete files[fd].exchange(nullptr);
      return 0;
    });
  }
  return NEXT(close)(fd);
}

STAND_IN(ssize_t, write, int fd, const void* bytes, size_t length) {
  File* file = find_file(fd);
  if (file == nullptr) return NEXT(write)(fd, bytes, length);
  for (;;) {
    const int error = locked([&] {
      return file->write({static_cast<const uint8_t*>(bytes), length});
    });
    if (error != EAGAIN || (fcntl(fd, F_GETFL) & O_NONBLOCK) != 0) return answer(error, length);
    // Only asking the connection manager for an event blocks.
    pollfd readable{.fd = fd, .events = POLLIN, .revents = 0};
    poll(&readable, 1, -1);
  }
}

STAND_IN(int, ioctl, int fd, unsigned long request, void* argument) {
  File* file = find_file(fd);
  if (file == nullptr || request != RDMA_VERBS_IOCTL) return NEXT(ioctl)(fd, request, argument);
  const int error =
      locked([&] { return file->ioctl(*static_cast<ib_uverbs_ioctl_hdr*>(argument)); });
  return static_cast<int>(answer(error, 0));
}

// libnl binds the socket and asks for its address, so it is a real one that is never sent to.
STAND_IN(int, socket, int domain, int type, int protocol) {
  if (domain != AF_NETLINK || protocol != NETLINK_RDMA) return NEXT(socket)(domain, type, protocol);
  const int fd = NEXT(socket)(domain, type, NETLINK_ROUTE);
  return fd < 0 ? fd : install(fd, open_netlink());
}

STAND_IN(ssize_t, sendmsg, int fd, const msghdr* message, int flags) {
  if (find_file(fd) == nullptr) return NEXT(sendmsg)(fd, message, flags);
  return stand_in_for_write(fd, message->msg_iov->iov_base, message->msg_iov->iov_len);
}

STAND_IN(ssize_t, recvmsg, int fd, msghdr* message, int flags) {
  File* file = find_file(fd);
  if (file == nullptr) return NEXT(recvmsg)(fd, message, flags);
  std::vector<uint8_t>& reply = *file->reply();
  const size_t length = reply.size();
  if (length > message->msg_iov->iov_len) die("a netlink reply does not fit");
  std::ranges::copy(reply, static_cast<uint8_t*>(message->msg_iov->iov_base));
  *static_cast<sockaddr_nl*>(message->msg_name) = {AF_NETLINK, 0, 0, 0};
  message->msg_namelen = sizeof(sockaddr_nl);
  message->msg_controllen = 0;
  message->msg_flags = 0;
  if ((flags & MSG_PEEK) == 0) reply.clear();
  return answer(length == 0 ? EAGAIN : 0, length);
}

// A doorbell is a fault, and the kernel ends a process whose thread blocks the signal for one.
STAND_IN(int, pthread_sigmask, int how, const sigset_t* wanted, sigset_t* before) {
  if (wanted == nullptr || how == SIG_UNBLOCK) return NEXT(pthread_sigmask)(how, wanted, before);
  sigset_t blocked = *wanted;
  sigdelset(&blocked, SIGSEGV);
  return NEXT(pthread_sigmask)(how, &blocked, before);
}

}  // namespace model
