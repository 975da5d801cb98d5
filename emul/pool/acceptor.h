#pragma once

#include "emul/pool/connection_cache.h"

namespace verbshim {

// The passive side of a handshake. Its state is that of the connections that are held or not yet
// open. The pool's lock guards it.
class Acceptor : PoolPart {
 public:
  explicit Acceptor(const PoolPart& pool) : PoolPart(pool) {}

  // Holds the request until it gets a slot, or rejects it, which sleeps.
  void on_request(const CmEvent& event);
  // The caller has taken a slot for a held request.
  void accept(Connection& request, Time now);
  // A held request has got no slot in time.
  void expire(Connection& request);

 private:
  // The local device that a request has come to, if the pool uses it.
  [[nodiscard]] std::optional<uint8_t> find_rail(const CmId& request) const;
  bool identify(Connection& request);
  wire::Answer answer_for(Connection& request);
  bool is_redundant(const Connection& request);
};

}  // namespace verbshim
