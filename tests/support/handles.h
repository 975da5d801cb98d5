#pragma once

#include <infiniband/verbs.h>

#include <cerrno>
#include <memory>
#include <type_traits>

namespace verbshim::test {

template <auto Destroy>
struct Destroyer {
  template <class T>
  void operator()(T* object) const {
    if constexpr (std::is_void_v<decltype(Destroy(object))>) {
      Destroy(object);
    } else {
      // The simulated device can be told to refuse once.
      for (int tries = 0; tries < 2 && Destroy(object) == EIO; ++tries) {
      }
    }
  }
};

template <class T, auto Destroy>
using Handle = std::unique_ptr<T, Destroyer<Destroy>>;

using Ah = Handle<ibv_ah, ibv_destroy_ah>;
using Channel = Handle<ibv_comp_channel, ibv_destroy_comp_channel>;
using Context = Handle<ibv_context, ibv_close_device>;
using Cq = Handle<ibv_cq, ibv_destroy_cq>;
using Mr = Handle<ibv_mr, ibv_dereg_mr>;
using Pd = Handle<ibv_pd, ibv_dealloc_pd>;
using Qp = Handle<ibv_qp, ibv_destroy_qp>;
using Srq = Handle<ibv_srq, ibv_destroy_srq>;

[[noreturn]] void throw_error(int error, const char* what);

// For verbs that return an errno, or -1 and set errno.
inline void check(int result, const char* what) {
  if (result != 0) throw_error(result < 0 ? errno : result, what);
}

// For verbs that return null and set errno.
template <class T>
T* check(T* object, const char* what) {
  if (object == nullptr) throw_error(errno, what);
  return object;
}

}  // namespace verbshim::test
