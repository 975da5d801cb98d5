#pragma once

#include <rdma/rdma_cma.h>

#include <list>

#include "tools/verbs/test_bed.h"

namespace verbshim::tools {

struct Link {
  Owned<ibv_qp> sender;
  Owned<ibv_qp> receiver;
};

// The address by which the RDMA CM, and so the pool, knows the start of this route. On InfiniBand
// it is the GID. Throws if there is none.
Address cm_address(const std::string& device, const Route& route);

// Connects RC queue pairs by librdmacm, which is the only way on iWARP.
class ConnectionManager {
 public:
  ConnectionManager(TestBed& bed, const Route& route);

  // librdmacm's own, in which the queue pairs have to be.
  [[nodiscard]] Owned<ibv_context> context() const;
  Link connect(const Workbench& bench, ibv_srq* srq);

 private:
  struct Event {
    rdma_cm_event_type type;
    rdma_cm_id* id;
  };

  void listen();
  sockaddr_storage other_listener();
  Event next_event();
  rdma_cm_id* await(rdma_cm_event_type type);

  TestBed& bed_;
  Owned<rdma_event_channel> channel_;
  sockaddr_storage source_;
  Owned<rdma_cm_id> listener_;
  std::vector<Owned<rdma_cm_id>> ends_;
  std::list<Event> early_events_;  // The other end connects while this one does.
};

}  // namespace verbshim::tools
