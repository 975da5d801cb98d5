#pragma once

#include <sys/types.h>

#include <memory>
#include <span>

#include "tests/models/fabric.h"

struct ib_uverbs_ioctl_hdr;

namespace model {

// The kernel's side of a descriptor. The calls run under the fabric's lock and return an errno.
class File {
 public:
  File() = default;
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  virtual ~File() = default;

  virtual int write(std::span<const uint8_t> /*command*/) { return EINVAL; }
  virtual int ioctl(ib_uverbs_ioctl_hdr& /*call*/) { return ENOTTY; }
  // The host whose doorbells a mapping of the file holds, or null.
  [[nodiscard]] virtual Host* doorbells() const { return nullptr; }
  // What a netlink socket has to read next.
  virtual std::vector<uint8_t>* reply() { return nullptr; }
};

// From now on calls on `fd` go to `file`, until it is closed. Returns `fd`.
int install(int fd, std::unique_ptr<File> file);
File* find_file(int fd);

std::unique_ptr<File> open_uverbs(Host& host);
// `fd` is an eventfd, which is kept readable while an event waits.
std::unique_ptr<File> open_rdma_cm(int fd);
std::unique_ptr<File> open_netlink();

// Makes stores to these pages, which must not be accessible, ring the host's doorbells.
void trap_doorbells(Host& host, void* pages, size_t length, uint64_t offset);

// The one device number of all the model's character devices.
constexpr uint64_t kDeviceNumber = 231 << 8;

}  // namespace model
