#pragma once

#include <rdma/rdma_cma.h>

#include <utility>
#include <vector>

#include "tests/support/support.h"

namespace verbshim::test {

// Connects queue pairs of this process through librdmacm, at $TEST_ADDRESS.
class Switchboard {
 public:
  struct End {
    ibv_pd* pd;  // Of context().
    QpSpec spec;
  };

  Switchboard();

  [[nodiscard]] ibv_context* context() const { return listener_->verbs; }
  [[nodiscard]] rdma_cm_id* last_caller() const { return ids_[ids_.size() - 2].get(); }

  // Makes the two queue pairs with rdma_create_qp(). On iWARP the caller must send first.
  std::pair<Qp, Qp> connect(const End& caller, const End& called, rdma_conn_param parameters);
  // For queue pairs that the program manages itself, with zeroed parameters, but one RDMA read on
  // iWARP.
  void connect(ibv_qp* caller, ibv_qp* called);

 private:
  using CmId = Handle<rdma_cm_id, rdma_destroy_id>;

  CmId make_id();
  rdma_cm_id* resolve();
  rdma_cm_id* await(rdma_cm_event_type expected);
  sockaddr* address() { return reinterpret_cast<sockaddr*>(&address_); }

  sockaddr_in address_{};
  Handle<rdma_event_channel, rdma_destroy_event_channel> events_{
      check(rdma_create_event_channel(), "rdma_create_event_channel")};
  CmId listener_ = make_id();
  std::vector<CmId> ids_;
};

// Null unless $TEST_DEVICE is an iWARP device, on which only a switchboard connects.
std::unique_ptr<Switchboard> switchboard_if_iwarp();

}  // namespace verbshim::test
