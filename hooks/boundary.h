#pragma once

#include "common/error.h"

// No exception crosses into C. A thread's cancellation is not one of these, and passes.
namespace verbshim {

// For verbs that return an errno.
template <typename Verb>
int returning_errno(Verb verb) {
  const NoCancel no_cancel;
  try {
    verb();
    return 0;
  } catch (const std::exception& error) {
    return errno = errno_of(error);
  }
}

// For verbs that return an object, or null with errno set.
template <typename Verb>
auto returning_object(Verb verb) -> decltype(verb()) {
  decltype(verb()) object = nullptr;
  returning_errno([&] { object = verb(); });
  return object;
}

}  // namespace verbshim
