#pragma once

#include <optional>

#include "emul/cm.h"
#include "emul/device.h"

namespace verbshim {

int post_empty_receive(const Device& device, ibv_qp* qp, uint64_t wr_id);

// An RC connection of a device to itself: one queue pair, or on iWARP two. Each request has one
// SGE. Making and destroying it can sleep.
class Loopback {
 public:
  static constexpr int kDepth = 32;

  Loopback(const Device& device, ibv_pd* pd, ibv_cq* send_cq, ibv_cq* recv_cq);

  [[nodiscard]] ibv_qp* sender() const { return sender_ ? sender_.get() : receiver_.get(); }
  [[nodiscard]] ibv_qp* receiver() const { return receiver_.get(); }

 private:
  void connect_to_itself();
  void connect_through_cm();

  const Device& device_;
  Owned<ibv_qp> receiver_;
  Owned<ibv_qp> sender_;  // Only on iWARP, as is the rest.
  std::optional<CmChannel> channel_;
  CmId active_;
  CmId passive_;
};

}  // namespace verbshim
