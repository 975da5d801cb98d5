#pragma once

#include <atomic>
#include <unordered_map>

#include "emul/pool/flow.h"
#include "emul/srq/receive_queue.h"

// What RD and XRC plug into the pool. The pool's lock guards these, and is held in every virtual
// call.
namespace verbshim {

struct Registered;
struct Unsettled;  // Has requests that are done and not yet retired.
struct Unbound;

class Sender : public Link<Registered>, public Link<Unsettled> {
 public:
  Sender(const Device& device, wire::Service kind, ibv_pd* domain, CompletionQueue& cq,
         ibv_qp_cap& cap, bool signal_all)
      : service(kind), pd(domain), pd_handle(domain->handle), queue(device, cq, cap, signal_all) {}

  const wire::Service service;
  ibv_pd* const pd;
  const uint32_t pd_handle;
  SendQueue queue;
  std::unordered_map<PeerKey, Peer, PeerKey::Hash> peers;
  Flow* last_flow = nullptr;  // The pool clears it when it frees that flow.
  uint32_t number = 0;
  uint32_t via = 0;
  uint64_t incarnation = 0;

  ibv_qp* plain_qp = nullptr;  // For multicast, and for peers without RD if `falls_back`.
  uint32_t plain_mtu = 0;
  uint32_t plain_room = 0;  // In its send queue.
  List<Flow, Queued> plain_blocked;
  bool falls_back = false;
  bool stops_on_error = false;

  // How long to wait for a receiver that gave this verdict.
  [[nodiscard]] virtual Clock::duration patience(wire::Verdict /*verdict*/,
                                                 uint32_t /*rnr_timer*/) const {
    return Clock::duration::max();
  }
  // Requests have been retired, with `error` the first failure among them.
  virtual void retired(ibv_wc_status /*error*/) {}

 protected:
  ~Sender() = default;
};

// What a receiver remembers of a flow, so that nothing is delivered twice.
struct Inflow : Link<Unbound> {
  uint64_t id = 0;
  class Receiver* receiver = nullptr;
  uint32_t expected = 0;
  uint32_t unbound_at = 0;  // In seconds.
  uint16_t bindings = 0;
  wire::Verdict refused = wire::Verdict::ok;  // About `expected`.
};

// A receiver's answer to one sender, good for as long as `*guard == seen`.
struct Admission {
  wire::Verdict verdict = wire::Verdict::gone;
  uint8_t access = 0;
  uint8_t rnr_timer = 0;
  uint32_t qkey = 0;
  uint32_t qp_num = 0;
  uint32_t seen = 0;
  const std::atomic<uint32_t>* guard = nullptr;

  // What RDMA may do on the direct connection that `hello` asks for.
  [[nodiscard]] uint8_t access_for(const wire::Hello& hello) const {
    return hello.qkey == qkey ? access : wire::Answer::kWrongQkey;
  }
};

class Receiver {
 public:
  Receiver(wire::Service kind, ibv_pd* domain, ReceiveQueue& receives, CompletionQueue& completions)
      : service(kind), pd(domain), queue(receives), cq(completions) {}

  const wire::Service service;
  ibv_pd* const pd;
  ReceiveQueue& queue;
  CompletionQueue& cq;
  std::unordered_map<uint64_t, Inflow> inflows;
  Sender* replies = nullptr;  // The same queue pair's sending half.
  uint32_t number = 0;
  uint16_t port = 0;
  uint32_t max_sge = 1;
  uint64_t incarnation = 0;

  virtual Admission admit(uint32_t via, uint32_t source) = 0;
  // A message for `via` has failed a receive.
  virtual void note_bad_receive(uint32_t /*via*/) {}
  // The device has refused RDMA for `via`.
  virtual void note_violation(uint32_t /*via*/) {}

 protected:
  ~Receiver() = default;
};

}  // namespace verbshim
