#pragma once

#include "emul/cm/listeners.h"
#include "emul/pool/connection_cache.h"

namespace verbshim {

// The active side of a handshake. It owns the estimate of how long one takes, and writes each
// flow's choice of port and path, and its retries. The pool's lock guards it.
class Connector : PoolPart {
 public:
  explicit Connector(const PoolPart& pool) : PoolPart(pool) {}

  [[nodiscard]] Clock::duration handshake_time() const { return handshake_time_; }
  // Begins a connection for the flow. The caller has taken a slot.
  void start(TxFlow& flow, CmChannel& channel, Time now);
  // The same for a raw connection. The flow goes on where it is, and a failure has no effect on it.
  void start_raw(TxFlow& flow, CmChannel& channel, Time now);
  // A step for any event but a connection request, on either side.
  void on_event(Connection& connection, const CmEvent& event);
  // The attempt has timed out, or failed with no word from a pool.
  void on_silence(Connection& connection);

 private:
  [[nodiscard]] Clock::duration answer_timeout(const TxFlow& flow) const;
  Connection& add_attempt(const TxFlow& flow, const RailPath& path, bool direct, Time now);
  void resolve(Connection& connection, const TxFlow& flow, CmChannel& channel);
  void find_gid(Connection& connection, uint16_t port);
  void send_request(Connection& connection);
  void on_accepted(Connection& connection, const CmEvent& event);
  void on_raw_accepted(Connection& connection, const CmEvent& event);
  void on_rejected(Connection& connection, const CmEvent& event);
  void on_absent(Connection& connection, bool on_every_port);
  void retry(TxFlow& flow, const Connection& failed, bool path_is_dead);
  bool recognise(TxFlow& flow, const wire::Answer& answer);

  TxFlowTable& flows_ = transport_.tx_flows;
  Clock::duration handshake_time_{};  // A moving average.
};

}  // namespace verbshim
