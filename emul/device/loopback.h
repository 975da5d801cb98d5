#pragma once

#include "emul/device/rdma_cm.h"

namespace verbshim {

int post_empty_receive(const Device& device, ibv_qp* qp, uint64_t wr_id);
// It is signalled and solicited.
int post_empty_send(const Device& device, ibv_qp* qp);

// Makes a failed completion on `cq` with no connection, by flushing a receive. The queue pair must
// live until that has been polled, since destroying it may purge the completion.
Owned<ibv_qp> flush_a_receive(const Device& device, ibv_pd* pd, ibv_cq* cq, uint64_t wr_id);

// An RC connection of a device to itself: one queue pair, or on iWARP two. Each request has one
// SGE. Making and destroying it can sleep. Nothing in it changes in between, so it needs no lock.
class Loopback {
 public:
  static constexpr int kDepth = 32;

  // RC ack time-outs, as powers of two of 4.096 us. A send fails after eight of them.
  static constexpr uint8_t kLongTimeout = 17;
  static constexpr uint8_t kShortTimeout = 14;

  Loopback(const Device& device, ibv_pd* pd, ibv_cq* send_cq, ibv_cq* recv_cq,
           uint8_t ack_timeout = kLongTimeout);

  [[nodiscard]] ibv_qp* sender() const { return sender_ ? sender_.get() : receiver_.get(); }
  [[nodiscard]] ibv_qp* receiver() const { return receiver_.get(); }

 private:
  void connect_to_itself(uint8_t ack_timeout);
  void connect_through_cm();

  const Device& device_;
  Owned<ibv_qp> receiver_;
  Owned<ibv_qp> sender_;  // Only on iWARP, as is the rest.
  std::optional<CmChannel> channel_;
  CmId active_;
  CmId passive_;
};

}  // namespace verbshim
