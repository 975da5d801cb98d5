#pragma once

#include <boost/container/static_vector.hpp>

#include "emul/transport/tx_scheduler.h"

namespace verbshim {

// Sends flows as plain UD, through their senders' real queue pairs: multicast, and peers without
// RD. It owns the record of each such send in flight. The pool's lock guards it.
class UdFallback {
 public:
  static constexpr uint32_t kMaxSends = 256;  // In flight, for all of a pool's senders.

  UdFallback(const Device& device, Counters& counters, TxScheduler& scheduler);

  // The flows that have something to send, served in turn.
  List<TxFlow, Queued> ready;

  // Makes the flow a plain one. Returns false if the device refuses its address.
  bool adopt(TxFlow& flow);
  [[gnu::noinline]] void send();
  [[gnu::noinline]] void on_completion(const ibv_wc& wc);
  // The sender's queue pair can take sends again.
  void unblock(TxEndpoint& sender);
  // The sender's WQEs have been flushed, so the completions of its sends mean nothing.
  void abandon(const TxEndpoint& sender);
  // Its real queue pair has been reset or destroyed, and the CQ drained: no more of them will come.
  void forget(const TxEndpoint& sender);

 private:
  struct Send {
    TxFlow* flow = nullptr;  // Null if it was abandoned.
    TxEndpoint* sender = nullptr;
  };

  ibv_wc_status post(TxFlow& flow, SendWqe& wqe);
  Send release(uint32_t index);

  const Device& device_;
  Counters& counters_;
  TxScheduler& scheduler_;
  std::array<Send, kMaxSends> sends_{};  // A wr_id holds the index.
  boost::container::static_vector<uint32_t, kMaxSends> free_;
};

}  // namespace verbshim
