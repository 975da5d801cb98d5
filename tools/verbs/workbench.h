#pragma once

#include <infiniband/verbs.h>

#include <cerrno>
#include <memory>

#include "tools/child.h"

// Verbs objects for tests. Every failure throws.
namespace verbshim::tools {

template <class T>
using Owned = std::unique_ptr<T, std::function<void(T*)>>;

// Takes over what the verb `what` made.
template <class T, class Destroy>
Owned<T> own(T* object, Destroy destroy, const char* what) {
  if (object == nullptr) fail(what, errno);
  return Owned<T>(object, destroy);
}

inline void must(int result, const char* what) {
  if (result != 0) fail(what, result < 0 ? errno : result);
}

Owned<ibv_context> open_device(const std::string& name);

// InfiniBand, RoCE or iWARP.
std::string transport_of(ibv_context* context, uint8_t port);

// What a workbench's objects are made for, beyond what every device has.
struct OptionalVerbs {
  bool cq_ex = false;
  bool qp_ex = false;
  uint32_t inline_bytes = 0;
  uint32_t depth = 16;  // Of every queue.
};

// An open device with a protection domain, and a completion queue for each direction.
struct Workbench {
  explicit Workbench(Owned<ibv_context> opened, const OptionalVerbs& wanted = {});

  [[nodiscard]] ibv_qp_init_attr_ex describe_qp(ibv_qp_type type, ibv_srq* srq = nullptr) const;
  [[nodiscard]] Owned<ibv_qp> make_qp(ibv_qp_type type, ibv_srq* srq = nullptr) const;
  [[nodiscard]] Owned<ibv_srq> make_srq() const;
  [[nodiscard]] Owned<ibv_xrcd> make_xrcd() const;
  [[nodiscard]] Owned<ibv_srq> make_xrc_srq(ibv_xrcd* xrcd) const;

  OptionalVerbs verbs;
  Owned<ibv_context> context;
  Owned<ibv_pd> pd;
  Owned<ibv_cq> send_cq;
  Owned<ibv_cq> receive_cq;
};

}  // namespace verbshim::tools
