#pragma once

#include <cassert>
#include <cerrno>
#include <system_error>

#include "common/scope.h"

// Only a Debug build checks invariants, since the plugin must never end its host program.
#ifdef VERBSHIM_CHECK_INVARIANTS
#define VERBSHIM_ASSERT(condition) assert(condition)
#else
#define VERBSHIM_ASSERT(condition) static_cast<void>(sizeof(condition))
#endif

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

// For a step of a clean-up that must go on whatever happens.
template <typename Step>
void attempt(Step step) noexcept {
  try {
    step();
  } catch (const std::exception&) {
    // The caller says what can be lost.
  }
}

}  // namespace verbshim
