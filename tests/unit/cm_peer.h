#pragma once

// One end of a connection made through librdmacm by queue pair number.

#include <rdma/rdma_cma.h>

#include <vector>

#include "tests/support/support.h"

namespace verbshim::test {

struct CmEvent {
  rdma_cm_event_type type;
  int status;
  std::vector<uint8_t> data;
};

class CmPeer {
 public:
  CmPeer(int device, rdma_port_space space);

  // Returns the port.
  uint16_t listen(uint16_t port = 0);
  void request(ibv_qp* qp, int device, uint16_t port, std::span<const uint8_t> data = {});
  // Answers the request that next_event returned last.
  void accept(ibv_qp* qp, std::span<const uint8_t> data = {});
  void reject(std::span<const uint8_t> data);
  // Follows a connect response, which iWARP does not have.
  void establish(ibv_qp* qp);
  CmEvent next_event();
  [[nodiscard]] bool has_event() const { return is_readable(channel_->fd, 0); }
  void hang_up() { id_.reset(); }

 private:
  using Id = Handle<rdma_cm_id, rdma_destroy_id>;
  Id bound_id(uint16_t port);
  void move_to(ibv_qp* qp, ibv_qp_state state);

  int device_;
  rdma_port_space space_;
  Handle<rdma_event_channel, rdma_destroy_event_channel> channel_;
  Id listener_;
  Id id_;
};

// A connection between queue pairs on two simulated devices. It lasts as long as this object.
struct CmLink {
  CmLink(ibv_qp* active, ibv_qp* passive);
  CmPeer client;
  CmPeer server;
};

int device_index(const ibv_context* context);

}  // namespace verbshim::test
