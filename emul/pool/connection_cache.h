#pragma once

#include <boost/range/adaptor/filtered.hpp>
#include <boost/range/adaptor/indirected.hpp>
#include <deque>

#include "emul/cm/connection_quota.h"
#include "emul/pool/frame_supply.h"
#include "emul/pool/standby.h"
#include "emul/transport/transport.h"

namespace verbshim {

// Owns a pool's connections, their slots, and the threads that make and destroy them. The pool's
// lock guards it, and is held in every call. Calls that say that they sleep let go of it meanwhile.
class ConnectionCache {
  struct Exists {
    bool operator()(const std::unique_ptr<Connection>& each) const { return each != nullptr; }
  };

 public:
  using Step = std::function<void(Connection&)>;

  ConnectionCache(Engine& engine, Transport& transport);

  const uint64_t pool_id;
  // These two are set once, when the pool opens.
  Owned<ibv_pd> pd;              // Of the shared connections on the program's device.
  std::deque<Standby> standbys;  // Rail 1 and up.
  ConnectionManager manager;
  ConnectionQuota quota;
  FrameSupply frames;
  Clock::duration first_frame_time{};  // From an acceptance to that frame; a moving average.

  // These are null if the connection has gone.
  [[nodiscard]] Connection* at(uint32_t index) const { return connections_[index].get(); }
  [[nodiscard]] Connection* find(const ibv_wc& wc) const {
    if (index_of(wc) != FrameSrq::kIndex) return at(index_of(wc));
    const auto found = on_srqs_.find(wc.qp_num);
    return found != on_srqs_.end() ? found->second : nullptr;
  }
  [[nodiscard]] Connection* find(ConnectionManager::Key key) const;
  // A loop over this must neither sleep nor add a connection.
  [[nodiscard]] auto all() const {
    return connections_ | boost::adaptors::filtered(Exists{}) | boost::adaptors::indirected;
  }
  // A shared connection that the flow could use: an open one, or else one that is being made.
  [[nodiscard]] Connection* shared_for(const TxFlow& flow) const;
  [[nodiscard]] const Device& device_of(uint8_t rail) const {
    return rail == 0 ? device_ : standbys[rail - 1].device;
  }

  // A raw connection is a luxury, so it takes a slot only while half of them are free.
  [[nodiscard]] bool has_room_for_raw() const {
    return quota.slots_in_use() < quota.limit(engine_.ctx().options.pool_size, Clock::now()) / 2;
  }

  Connection& add(uint8_t rail);
  // Queues a step, which is skipped if the connection is broken by then. A throw breaks it.
  void post(ConnectionManager::Key key, Step step);
  [[gnu::noinline]] void mark_open(Connection& connection);

  // These are for steps. They sleep, and throw if the connection breaks meanwhile.
  void sleep_in(Connection& connection, const std::function<void()>& call);
  // The queue pair is left in INIT, with its receives. A direct one goes in `direct_pd`.
  void create_qp(Connection& connection, ibv_pd* direct_pd, uint32_t max_sge);
  void move_to_rts(Connection& connection, uint8_t peer_depth, uint8_t reads_out, uint8_t reads_in);

  // Claims entries in an internal CQ, and returns its index. It sleeps if it must make one.
  size_t claim_cq(int entries, uint8_t rail = 0);
  // A flow has come to `successor`. RDMA that it sent by another path may still be on its way, and
  // must not land after what follows it.
  void fence(const FrameChannel& successor, uint64_t source_incarnation, uint32_t target);

  void destroy_later(Connection& connection);
  // These sleep, so they are never called inside a poll.
  void destroy_now(Connection& connection);
  void destroy_if(const std::function<bool(const Connection&)>& is_doomed);

 private:
  ibv_pd* pd_for(Connection& connection, ibv_pd* direct_pd);
  Owned<ibv_qp> make_qp(Connection& connection, ibv_pd* direct_pd, uint32_t max_sge);
  void note_refusal(Connection& connection, const std::system_error& error);
  void await_recall(Connection& connection);
  void destroy(ConnectionManager::Key key) noexcept;
  void move_to(Connection& connection, ibv_qp* qp, ibv_qp_state state, uint8_t reads_out,
               uint8_t reads_in) const;

  Engine& engine_;
  const Device& device_;
  Transport& transport_;
  std::vector<std::unique_ptr<Connection>> connections_;  // With gaps; a wr_id holds the index.
  std::unordered_map<uint32_t, Connection*> on_srqs_;     // By queue pair number.
  uint32_t made_ = 0;
};

// The base of the parts that work on a pool's connections.
struct PoolPart {
  Engine& engine_;
  const DeviceContext& ctx_;
  ConnectionCache& cache_;
  Transport& transport_;
};

// An XRC SRQ's number selects one port, so that the port makes the number unique on its host.
inline constexpr uint8_t kMaxPortChoices = 4;
inline uint8_t port_choices(wire::Service service) {
  return service == wire::Service::rd ? kMaxPortChoices : 1;
}

}  // namespace verbshim
