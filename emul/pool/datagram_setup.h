#pragma once

#include "emul/pool/connection_cache.h"

namespace verbshim {

// Readies a pool for datagrams once it is crowded or a peer's is: it makes the socket and each
// peer's address handle, and tells the peer over their shared connection. It owns the table through
// which peers on one host share a handle. The pool's lock guards it.
class DatagramSetup : PoolPart {
 public:
  explicit DatagramSetup(const PoolPart& pool) : PoolPart(pool) {}

  void run(bool is_crowded, Time now);
  // The socket goes before the address handles that its sends use. Called without the lock.
  void close();

 private:
  void prepare(ConnectionManager::Key key, const DatagramPeer& peer, bool is_crowded);
  void open_socket(uint8_t port);
  void add_receives(uint32_t wanted);

  std::map<std::pair<decltype(Ip::bytes), decltype(Ip::bytes)>, std::weak_ptr<ibv_ah>> handles_;
  bool has_failed_ = false;  // The device has no UD, or no room for the socket.
  Time next_expiry_;
};

}  // namespace verbshim
