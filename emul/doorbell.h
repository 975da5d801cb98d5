#pragma once

#include <optional>

#include "emul/cm.h"
#include "emul/device.h"

namespace verbshim {

int post_empty_receive(const Device& device, ibv_qp* qp, uint64_t wr_id);

// Makes a real, solicited completion on one of the program's CQs: the only way to raise an event
// on its channel. It is a queue pair connected to itself, or on iWARP to a second one.
class Doorbell {
 public:
  Doorbell(const Device& device, ibv_cq* target);

  // Returns false if the doorbell has broken. Its receive may then still be flushed.
  bool ring(uint64_t wr_id);
  // Waits, briefly, until every ring has made its completion.
  void await_rings();

 private:
  bool reap();
  void connect_to_itself();
  void connect_through_cm();

  const Device& device_;
  Owned<ibv_pd> pd_;
  Owned<ibv_cq> sends_;
  Owned<ibv_qp> receiver_;
  Owned<ibv_qp> sender_;  // Only on iWARP, as is the rest.
  std::optional<CmChannel> channel_;
  CmId active_;
  CmId passive_;

  int under_way_ = 0;
  bool broken_ = false;
};

}  // namespace verbshim
