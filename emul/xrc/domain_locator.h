#pragma once

#include <sys/stat.h>

#include <array>
#include <optional>

#include "common/descriptor.h"

namespace verbshim {

// The descriptors that make up an XRC domain: its table, and an eventfd that announces changes.
using DomainFds = std::array<Descriptor, 2>;

// How the processes that open one file find its domain, with no daemon and nothing written.
// Each member holds a read lock on one byte far past the file's end, whose offset names its socket,
// and hands the domain to whoever shows a descriptor of the file. This owns the lock and the
// socket. It needs no mutex: after enter(), only the background thread calls it.
class DomainLocator : NonCopyable {
 public:
  // `fd` stays the caller's.
  DomainLocator(int fd, const char* device);
  ~DomainLocator();

  // Follows ibv_open_xrcd()'s O_CREAT and O_EXCL. Returns nothing to the one who must create it.
  std::optional<DomainFds> enter(int oflags);

  // Readable when someone asks to join.
  [[nodiscard]] int socket() const { return socket_.get(); }
  void serve(const DomainFds& domain);

 private:
  bool set_lock(short type, off_t offset) const;
  void lock(off_t offset) const;
  [[nodiscard]] std::optional<off_t> locked_in(off_t first, off_t last) const;
  [[nodiscard]] std::optional<off_t> some_member() const;
  void advertise();
  void withdraw();
  bool try_to_create();
  std::optional<DomainFds> ask(off_t member, int timeout_ms) const;

  Descriptor file_;
  struct stat identity_ {};
  off_t creation_byte_;  // Whoever is creating the domain locks it; members' bytes follow.
  off_t own_ = 0;        // This member's byte.
  Descriptor socket_;
};

// A descriptor of the same file with locks of its own.
Descriptor reopen(int fd, int flags);

}  // namespace verbshim
