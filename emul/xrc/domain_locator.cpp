#include "emul/xrc/domain_locator.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <string>
#include <thread>

#include "common/clock.h"
#include "common/lock.h"
#include "common/log.h"
#include "common/random.h"

namespace verbshim {
namespace {

constexpr off_t kFirstOffset = off_t{1} << 62;
constexpr int kMemberBits = 32;
constexpr off_t kMembers = (off_t{1} << kMemberBits) - 1;
constexpr uint64_t kRegions = uint64_t{1} << 29;
constexpr auto kMaxWait = 20s;
constexpr int kFirstTimeoutMs = 250;
constexpr int kMaxTimeoutMs = 4000;
constexpr int kMaxServedInATurn = 64;

// A domain belongs to one device of one host, though its file may be on a network.
off_t region_of(const char* device) {
  std::array<char, 64> boot{};
  const Descriptor boot_id(open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC));
  if (read(boot_id.get(), boot.data(), boot.size() - 1) < 0) fail(errno);
  // FNV-1a, since every release must arrive at the same number.
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char c : std::string(boot.data()) + device) hash = (hash ^ c) * 0x100000001b3;
  return kFirstOffset + static_cast<off_t>((hash % kRegions) << kMemberBits);
}

struct SocketName {
  explicit SocketName(off_t member) {
    const std::string name = "verbshim/xrc/" + std::to_string(member);
    name.copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
    length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  socklen_t length;
};

// Both messages of a join are one byte and two descriptors.
struct FdMessage {
  using Fds = std::array<int, 2>;

  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(Fds))> control{};
  msghdr message{nullptr, 0, &data, 1, control.data(), control.size(), 0};

  bool send(int socket, Fds fds) {
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(sizeof(fds));
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(header), fds.data(), sizeof(fds));
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) == 1;
  }

  // Returns false if nothing was there. Descriptors that did not come stay empty.
  bool receive(int socket, DomainFds& fds) {
    if (recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) < 0) return false;
    const cmsghdr* header = CMSG_FIRSTHDR(&message);
    if (header == nullptr || header->cmsg_type != SCM_RIGHTS) return true;
    Fds received{};
    const size_t bytes = std::min(sizeof(received), header->cmsg_len - CMSG_LEN(0));
    memcpy(received.data(), CMSG_DATA(header), bytes);
    for (size_t i = 0; i < bytes / sizeof(int); ++i) fds[i] = Descriptor(received[i]);
    return true;
  }
};

// A forked child has no thread to answer with, so it must not keep a member's lock and socket
// alive. process_lock() guards the set.
std::set<int>& closed_in_children() {
  static auto* const fds = [] {
    auto* fresh = new std::set<int>;
    pthread_atfork(nullptr, nullptr, [] {
      for (const int fd : closed_in_children()) close(fd);
      closed_in_children().clear();
    });
    return fresh;
  }();
  return *fds;
}

void close_in_children(const Descriptor& fd, bool closed) {
  std::set<int>& fds = closed_in_children();
  const Guard guard(process_lock());
  if (closed) {
    fds.insert(fd.get());
  } else {
    fds.erase(fd.get());
  }
}

bool is_open_file(int fd) {
  const int flags = fcntl(fd, F_GETFL);
  return flags >= 0 && (flags & O_PATH) == 0;
}

}  // namespace

Descriptor reopen(int fd, int flags) {
  return Descriptor(open(("/proc/self/fd/" + std::to_string(fd)).c_str(),
                         flags | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
}

DomainLocator::DomainLocator(int fd, const char* device) : creation_byte_(region_of(device)) {
  if (!is_open_file(fd)) fail(EBADF);
  file_ = reopen(fd, O_RDONLY);
  check(fstat(file_.get(), &identity_));
  close_in_children(file_, true);
}

DomainLocator::~DomainLocator() {
  withdraw();
  close_in_children(file_, false);
}

bool DomainLocator::set_lock(short type, off_t offset) const {
  flock range{.l_type = type, .l_whence = SEEK_SET, .l_start = offset, .l_len = 1, .l_pid = 0};
  return fcntl(file_.get(), F_OFD_SETLK, &range) == 0;
}

void DomainLocator::lock(off_t offset) const {
  if (set_lock(F_RDLCK, offset)) return;
  const int error = errno;
  log(LogLevel::error, "cannot take a read lock on the XRC domain's file: %s", strerror(error));
  fail(error == EAGAIN ? EBUSY : error);
}

// Some byte in the range that another descriptor has locked. Programs' own locks begin before it.
std::optional<off_t> DomainLocator::locked_in(off_t first, off_t last) const {
  flock range{.l_type = F_WRLCK,
              .l_whence = SEEK_SET,
              .l_start = first,
              .l_len = last - first + 1,
              .l_pid = 0};
  check(fcntl(file_.get(), F_OFD_GETLK, &range));
  if (range.l_type == F_UNLCK) return std::nullopt;
  if (range.l_start >= first) return range.l_start;
  log(LogLevel::error,
      "the XRC domain's file is locked to its end (fcntl or lockf), which hides "
      "its users; lock a range of it, or use flock()");
  fail(EBUSY);
}

// A random one, so that a member that is stopped does not hide the others.
std::optional<off_t> DomainLocator::some_member() const {
  const off_t first = creation_byte_ + 1;
  const off_t last = creation_byte_ + kMembers;
  const off_t cut = first + static_cast<off_t>(random_id() % (kMembers - 1));
  if (const auto member = random_id() % 2 == 0 ? locked_in(first, cut) : locked_in(cut, last)) {
    return member;
  }
  return locked_in(first, last);
}

void DomainLocator::advertise() {
  Descriptor socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  off_t own = 0;
  // The byte after the creation byte stays free, or the two locks would merge.
  const auto bind_somewhere = [&] {
    own = creation_byte_ + 2 + static_cast<off_t>(random_id() % (kMembers - 2));
    const SocketName name(own);
    return bind(socket.get(), name.get(), name.length) == 0;
  };
  while (!bind_somewhere()) {
    if (errno != EADDRINUSE) fail(errno);
  }
  lock(own);
  own_ = own;
  socket_ = std::move(socket);
  close_in_children(socket_, true);
}

// The lock goes first: while it stands, the socket's name is the member's.
void DomainLocator::withdraw() {
  if (!socket_) return;
  set_lock(F_UNLCK, own_);
  close_in_children(socket_, false);
  socket_ = {};
}

// A read-only file takes no exclusive lock, so each creator shows its intent and then looks for
// others.
bool DomainLocator::try_to_create() {
  lock(creation_byte_);
  const bool alone = !locked_in(creation_byte_, creation_byte_ + kMembers);
  if (alone) advertise();
  set_lock(F_UNLCK, creation_byte_);
  return alone;
}

std::optional<DomainFds> DomainLocator::ask(off_t member, int timeout_ms) const {
  const Descriptor socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const SocketName name(member);
  // Only a member may be given the file, so it must still be one once the socket is connected.
  if (connect(socket.get(), name.get(), name.length) != 0 || !locked_in(member, member)) {
    return std::nullopt;
  }
  std::array<int, 2> ends{};
  check(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()));
  const Descriptor reply(ends[0]);
  {
    // If the member dies, its end closes and the wait ends at once.
    const Descriptor theirs(ends[1]);
    const Descriptor proof = reopen(file_.get(), O_RDONLY);
    if (!FdMessage().send(socket.get(), {proof.get(), theirs.get()})) return std::nullopt;
  }
  pollfd readable{.fd = reply.get(), .events = POLLIN, .revents = 0};
  poll(&readable, 1, timeout_ms);
  DomainFds domain;
  if (!FdMessage().receive(reply.get(), domain) || !domain[1]) return std::nullopt;
  return domain;
}

std::optional<DomainFds> DomainLocator::enter(int oflags) {
  const auto end = Clock::now() + kMaxWait;
  for (int timeout_ms = kFirstTimeoutMs;; timeout_ms = std::min(2 * timeout_ms, kMaxTimeoutMs)) {
    if (const std::optional<off_t> member = some_member()) {
      if ((oflags & O_EXCL) != 0) fail(EINVAL);
      if (std::optional<DomainFds> domain = ask(*member, timeout_ms)) {
        advertise();
        // Had the file been without a member for a moment, it could have a new domain by now.
        if (locked_in(*member, *member)) return domain;
        withdraw();
      }
    } else if ((oflags & O_CREAT) == 0) {
      fail(EAGAIN);
    } else if (try_to_create()) {
      return std::nullopt;
    }
    if (Clock::now() >= end) break;
    std::this_thread::sleep_for(std::chrono::microseconds(random_id() % (4 * timeout_ms)));
  }
  log(LogLevel::error,
      "no process of this XRC domain answers; they are stopped, or in another network namespace");
  fail(ETIMEDOUT);
}

void DomainLocator::serve(const DomainFds& domain) {
  for (int served = 0; served < kMaxServedInATurn; ++served) {
    DomainFds visible;
    if (!FdMessage().receive(socket_.get(), visible)) return;
    const auto& [proof, reply] = visible;
    struct stat file {};
    // Anyone who can see a file can get an O_PATH descriptor of it.
    if (reply && is_open_file(proof.get()) && fstat(proof.get(), &file) == 0 &&
        file.st_dev == identity_.st_dev && file.st_ino == identity_.st_ino) {
      FdMessage().send(reply.get(), {domain[0].get(), domain[1].get()});
    }
  }
}

}  // namespace verbshim
