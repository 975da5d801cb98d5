#pragma once

#include "emul/pool/acceptor.h"
#include "emul/pool/connector.h"

namespace verbshim {

// Writes the timers in each Connection. It ends handshakes that take too long, pings silent peers,
// closes idle connections, and has broken ones destroyed. The pool's lock guards it.
class Watchdog : PoolPart {
 public:
  Watchdog(const PoolPart& pool, Connector& connector, Acceptor& acceptor)
      : PoolPart(pool), connector_(connector), acceptor_(acceptor) {}

  void run(Time now);

 private:
  void check_open(Connection& connection, Time now);
  void check_broken(Connection& connection, Time now);

  Connector& connector_;
  Acceptor& acceptor_;
};

}  // namespace verbshim
