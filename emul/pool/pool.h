#pragma once

#include "emul/pool/datagram_setup.h"
#include "emul/pool/frame_balancer.h"
#include "emul/pool/linger.h"
#include "emul/pool/path_monitor.h"
#include "emul/pool/slot_arbiter.h"
#include "emul/pool/watchdog.h"

namespace verbshim {

// The bounded pool of RC connections that carries a context's RD and XRC traffic. It owns the parts
// below, and drives them as an Engine. "The pool's lock" is that engine's data lock. It guards the
// parts and the endpoints, and comes before any receive queue's lock.
class Pool final : public Engine {
 public:
  // It has no thread, queue or descriptor until open().
  explicit Pool(DeviceContext& ctx);
  ~Pool();

  [[nodiscard]] Lock& lock() const { return polling_.lock; }
  Transport& transport() { return transport_; }
  Linger& linger() { return linger_; }

  // What takes the completions of WorkKind::local, by queue pair number.
  std::unordered_map<uint32_t, std::function<void(const ibv_wc&)>> local_queues;

  // These are called without the lock, and may sleep.

  void open();
  // Where the real UD queue pairs complete their sends.
  [[nodiscard]] ibv_cq* datagram_cq() const { return datagram_cq_; }
  // Adds the receiver. Returns false if other processes hold every port that its number selects.
  // Unless this is the last resort, it also does so in place of taking more than its share of
  // ports.
  bool listen(RxEndpoint& receiver, bool is_last_resort);
  // The same, with a number in [first, last] that no other process on the host can have.
  void listen_on_a_free_number(RxEndpoint& receiver, uint32_t first, uint32_t last);
  [[noreturn]] void fail_for_lack_of_ports() const;
  void remove(RxEndpoint& receiver);
  // Ends all access to the region through a standby. No engine can find it any more.
  void withdraw(const Region& region);
  // Whether a standby at either end offers another way between these addresses.
  bool has_other_paths(const Route& route);

  // These are called with the lock, and let go of it while they destroy connections.

  // The device lets go of all the sender's WQEs, which never complete, and its peers are forgotten.
  void reset(TxEndpoint& sender);
  // The receiver's senders are told that it has gone, and its receives come back to their queue.
  void reset(RxEndpoint& receiver);
  // What some receiver admits has changed.
  void review_admissions();
  // As in ConnectionCache, which lets go of the lock to make a CQ.
  size_t claim_cq(int entries) { return cache_.claim_cq(entries); }

 private:
  void open_standbys();
  void process(int count, PollOutput& output) override;
  int finish_poll(CompletionQueue& cq, int work, int count, ibv_wc* wc) override;
  int finish_poll_of_one(CompletionQueue& cq, int count, ibv_wc* wc);
  int finish_raw_poll(CompletionQueue& cq, int arrived, int count, ibv_wc* wc);
  [[gnu::noinline]] void dispatch_all(std::span<const ibv_wc> completions, PollOutput& output);
  void dispatch(const ibv_wc& wc);
  [[gnu::noinline]] void dispatch_unconnected(const ibv_wc& wc);
  void receives_posted() override;
  Time housekeep(Time now) override;

  Transport transport_;
  Lock opening_;  // Guards the next two until they are set. It comes before the pool's lock.
  std::optional<Listeners> listeners_;
  ibv_cq* datagram_cq_ = nullptr;
  ConnectionCache cache_{*this, transport_};
  const PoolPart parts_{*this, ctx_, cache_, transport_};
  Connector connector_{parts_};
  Acceptor acceptor_{parts_};
  SlotArbiter arbiter_{parts_, connector_, acceptor_};
  Watchdog watchdog_{parts_, connector_, acceptor_};
  PathMonitor path_monitor_{parts_};
  FrameBalancer balancer_{parts_};
  DatagramSetup datagram_setup_{parts_};
  Linger linger_{parts_};
  // Frames have acks to send soon after a program stops polling, so only these let ticks be
  // skipped.
  Counter raw_polls_;
  bool is_open_ = false;  // From the end of open(). The pool's lock guards it.
};

// Finds a context's pool, or makes it. The endpoints own the pool, and it goes with the last of
// them, since closing a device may not call librdmacm.
class SharedPool {
 public:
  explicit SharedPool(DeviceContext& ctx) : ctx_(ctx) {}

  std::shared_ptr<Pool> get();
  // Null if nothing uses one.
  std::shared_ptr<Pool> existing();

 private:
  DeviceContext& ctx_;
  Lock lock_;  // Guards `pool_`.
  std::weak_ptr<Pool> pool_;
};

}  // namespace verbshim
