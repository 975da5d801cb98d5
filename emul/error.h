#pragma once

#include <pthread.h>

#include <cerrno>
#include <system_error>

namespace verbshim {

// Control paths report failure by exception; the hooks turn it back into an errno.
[[noreturn, gnu::cold]] inline void fail(int code) {
  throw std::system_error(code != 0 ? code : EIO, std::generic_category());
}

// Verbs return an errno, its negative, or -1 with errno set, depending on the vendor.
inline int errno_of(int result) {
  if (result == -1) return errno != 0 ? errno : EIO;
  return result < 0 ? -result : result;
}

// How providers and kernels say that they lack a verb.
inline bool means_unsupported(int error) {
  return error == EOPNOTSUPP || error == ENOSYS || error == EPROTONOSUPPORT;
}

inline void check(int result) {
  if (result != 0) fail(errno_of(result));
}

template <typename T>
T* check(T* object) {
  if (object == nullptr) fail(errno);
  return object;
}

inline int errno_of(const std::exception& error) {
  const auto* system = dynamic_cast<const std::system_error*>(&error);
  return system != nullptr ? system->code().value() : ENOMEM;
}

// Programs cancel threads that are inside verbs. Unwinding from half-way through a change of state,
// or through a destructor, would damage or end the process, so such stretches hold this.
class NoCancel {
 public:
  NoCancel() noexcept { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
  ~NoCancel() { pthread_setcancelstate(before_, nullptr); }
  NoCancel(const NoCancel&) = delete;
  NoCancel& operator=(const NoCancel&) = delete;

 private:
  int before_ = PTHREAD_CANCEL_ENABLE;
};

}  // namespace verbshim
