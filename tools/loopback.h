#pragma once

#include <infiniband/verbs.h>

#include <cerrno>
#include <memory>

#include "tools/child.h"

struct rdma_cm_id;
struct rdma_event_channel;

// Verbs objects on one port that talk to each other. Every failure throws.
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

// The verbs that a workbench's objects are made for, beyond those that every device has.
struct OptionalVerbs {
  bool cq_ex = false;
  bool qp_ex = false;
  uint32_t inline_bytes = 0;
};

// An open device with a protection domain, and a completion queue for each direction.
struct Workbench {
  static constexpr uint32_t kDepth = 16;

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

// The way from a port to itself.
struct Route {
  ibv_ah_attr address;
  ibv_mtu mtu;
  std::string description;
};

// A `port` of zero or a negative `gid_index` is chosen here.
Route find_route(ibv_context* context, int port, int gid_index);

inline constexpr uint32_t kQkey = 0x76736869;

// Takes a queue pair of any type from RESET to where it works. UD has no `peer`.
void activate(ibv_qp* qp, const Route& route, uint32_t peer = 0);

struct Link {
  Owned<ibv_qp> sender;
  Owned<ibv_qp> receiver;
};

// Connects RC queue pairs by librdmacm, which is the only way on iWARP.
class ConnectionManager {
 public:
  explicit ConnectionManager(const std::string& device);

  // librdmacm's own, in which the queue pairs have to be.
  [[nodiscard]] Owned<ibv_context> context() const;
  Link connect(const Workbench& bench, ibv_srq* srq);

 private:
  Owned<rdma_cm_id> make_id();
  rdma_cm_id* await(int event_type);

  Owned<rdma_event_channel> channel_;
  Owned<rdma_cm_id> listener_;
  std::vector<Owned<rdma_cm_id>> ends_;
};

}  // namespace verbshim::tools
