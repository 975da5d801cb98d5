#pragma once

#include <map>

#include "emul/pool/connection.h"

namespace verbshim {

// Owns a pool's frames: a slab for each protection domain that has a connection, and the SRQs on
// which shared connections receive where the device has them. The pool's lock guards it. Calls that
// are not const are for a connection's own steps, and let go of the lock while they pin or unpin.
class FrameSupply {
 public:
  FrameSupply(Engine& engine, ConnectionManager& manager);

  // Attaches the connection's ring, at the least depth. Throws if there is no memory.
  void attach(Connection& connection, ibv_pd* pd);
  // The connection's queue pair has been destroyed.
  void detach(Connection& connection);
  // Raises or lowers the depth of its ring. Throws if there is no memory.
  void set_depth(Connection& connection, uint8_t depth);
  // Adds frames for sending to its slab.
  void add_send_frames(const Connection& connection);
  // The depth that the budget still has for connections beyond their least. It may be negative.
  [[nodiscard]] int64_t spare_depth() const;

 private:
  struct Domain {
    const Device* device = nullptr;
    FrameSlab slab;
    uint32_t connections = 0;
    uint32_t held = 0;         // Frames for slots and for receiving.
    uint32_t extra_sends = 0;  // Frames that stalled connections have made necessary.

    [[nodiscard]] size_t wanted() const;
  };
  struct Shared {
    Shared(const Device& device, Owned<ibv_srq> made) : srq(device, std::move(made)) {}

    FrameSrq srq;
    uint32_t connections = 0;
    uint32_t credits = 0;  // The sum of their depths.
  };

  void pin(ibv_pd* pd, uint32_t frames);
  Shared* join_srq(ibv_pd* pd);
  void stock(ibv_pd* pd, Shared& shared);
  void leave(ibv_pd* pd, Shared* shared);
  Shared* shared_of(const Connection& connection);

  DeviceContext& ctx_;
  Counter& pinned_bytes_;
  ConnectionManager& manager_;
  const int64_t depth_budget_;
  std::map<ibv_pd*, Domain> domains_;
  std::list<Shared> srqs_;  // New connections join the last.
  int64_t connections_ = 0;
  int64_t total_depth_ = 0;
};

}  // namespace verbshim
