#include "emul/context/regions.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace verbshim {
namespace {

// The kernel reads the word to compare it, and is told to wake and move no waiter. Unlike
// process_vm_readv(), no sandbox forbids this call.
bool kernel_can_read(uintptr_t address) {
  const int saved_errno = errno;
  uint32_t unused = 0;
  const bool faulted = syscall(SYS_futex, address & ~uintptr_t{3}, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0,
                               &unused, 0) < 0 &&
                       errno == EFAULT;
  errno = saved_errno;
  return !faulted;
}

}  // namespace

bool Region::is_readable(const void* base, uint64_t length) {
  const auto first = reinterpret_cast<uintptr_t>(base);
  return length == 0 || (kernel_can_read(first) && kernel_can_read(first + length - 1));
}

bool Regions::probe(const Region& region) const {
  if (region.kind.get() != Region::Kind::unprobed) return region.kind.get() == Region::Kind::host;
  const bool readable = Region::is_readable(region.base, region.length);
  if (!readable) any_unreachable_ = true;
  region.kind.set(readable ? Region::Kind::host : Region::Kind::device);
  return readable;
}

}  // namespace verbshim
