#pragma once

#include "emul/srq/receive_queue.h"
#include "emul/transport/tx_flow.h"

namespace verbshim {

// RD and XRC plug into the transport through the two classes here. The pool's lock guards all of
// this file's state, and is held in every virtual call.

class RxEndpoint;
struct Registered;  // Tags the list of all a pool's senders.
struct Unbound;     // Tags receive flows that have no stream.
struct OfFlow;      // Tags the streams of one receive flow.
struct AckDue;      // Tags the streams of one channel that owe an ack.
struct Starved;     // Tags streams that wait for the program to post a receive.

// The sending half of a queue pair. It owns the send queue, and a flow to each peer.
class TxEndpoint : public Link<Registered> {
 public:
  TxEndpoint(const DeviceContext& ctx, wire::Service kind, CompletionQueue& cq,
             ibv_qp_init_attr_ex& attr)
      : service(kind), pd(attr.pd), queue(ctx, pd, cq, attr.cap, attr.sq_sig_all != 0) {}

  const wire::Service service;
  ibv_pd* const pd;
  SendQueue queue;
  CompletionOrder order{*this};
  std::unordered_map<PeerKey, Peer, PeerKey::Hash> peers;
  TxFlow* last_flow = nullptr;  // A cache, which is cleared when that flow is freed.
  uint32_t number = 0;          // These three are as in wire::Hello.
  uint32_t recv_qpn = 0;
  uint64_t incarnation = 0;
  bool stops_on_error = false;   // As RC does; RD goes on.
  bool orders_per_peer = false;  // Each flow has a CompletionOrder of its own.

  // The real UD queue pair, which UdFallback uses. Multicast always goes that way.
  struct {
    ibv_qp* qp = nullptr;
    uint32_t mtu = 0;   // Bytes.
    uint32_t room = 0;  // Free WQEs in its send queue.
    bool paused = false;
    bool for_unicast = false;  // Whether peers without RD get plain UD too.
    List<TxFlow, Queued> blocked;
  } ud;

  // How long to wait for a receiver that has given this status.
  [[nodiscard]] virtual Clock::duration timeout_for(wire::Status /*status*/,
                                                    uint32_t /*rnr_timer*/) const {
    return Clock::duration::max();
  }
  // With `stops_on_error`: WQEs have been retired, and `error` is the first failure among them.
  virtual void retired(ibv_wc_status /*error*/) {}

 protected:
  ~TxEndpoint() = default;
};

inline wire::Open open_of(const TxFlow& flow, uint32_t sequence) {
  const TxEndpoint& sender = flow.sender;
  return {wire::Kind::open,
          sender.service,
          flow.stream,
          sequence,
          flow.peer.flow_id,
          sender.incarnation,
          flow.peer.incarnation,
          sender.number,
          flow.key.number,
          sender.recv_qpn,
          0};
}

// A receiver's answer to one sender. It holds for as long as `*version == version_seen`.
struct Admission {
  wire::Status status = wire::Status::gone;
  uint8_t access = 0;     // The IBV_ACCESS_REMOTE_* flags.
  uint8_t rnr_timer = 0;  // The code of min_rnr_timer.
  bool is_local = true;   // Only this context can change it, and it then reviews its connections.
  uint32_t qkey = 0;
  uint32_t qp_num = 0;  // For the receive completions.
  uint32_t version_seen = 0;
  const std::atomic<uint32_t>* version = nullptr;

  [[nodiscard]] bool is_current() const {
    return version->load(std::memory_order_relaxed) == version_seen;
  }
  // What RDMA may do on the direct connection that `hello` asks for.
  [[nodiscard]] uint8_t access_for(const wire::Hello& hello) const {
    return hello.qkey == qkey ? access : wire::Answer::kWrongQkey;
  }
};

// The receiving end of one flow on one channel, which owns it.
struct RxStream : Link<OfFlow>, Link<AckDue>, Link<Starved> {
  static constexpr uint64_t kNoFastPath = UINT64_MAX;

  FrameChannel* channel = nullptr;
  RxEndpoint* receiver = nullptr;  // Null once it has gone, and then so is `flow`.
  struct RxFlow* flow = nullptr;
  Admission admission;
  uint64_t fast_qkey = kNoFastPath;  // The admitted Q_Key, unless each message needs every check.
  ibv_wc completion{};               // What all its completions share.
  uint32_t next = 0;                 // The sequence number of its next message.
  uint32_t window = 0;               // For its next ack.
  uint32_t recv_qpn = 0;
  uint16_t id = 0;
  wire::Status stop = wire::Status::ok;  // Otherwise it drops all it gets until the next Open.
  bool stop_sent = false;
  bool resume = false;      // Receives have been posted since the stop, so an ack of ok follows it.
  bool offers_raw = false;  // With its next ack.

  void halt(wire::Status status) {
    stop = status;
    fast_qkey = kNoFastPath;
  }
};

// What a receiver remembers of a flow, so that no message takes two receives.
struct RxFlow : Link<Unbound> {
  uint64_t id = 0;
  RxEndpoint* receiver = nullptr;
  List<RxStream, OfFlow> streams;  // More than one while an old channel has not yet ended.
  uint32_t expected = 0;           // The sequence number to deliver next.
  uint32_t refused_sequence = 0;   // A message that has failed a receive, if `refusal` is not ok.
  wire::Status refusal = wire::Status::ok;
  Time unbound_at;
};

// An RD queue pair's receiving half, or an XRC SRQ. It owns a record of each flow to it.
class RxEndpoint {
 public:
  RxEndpoint(wire::Service kind, ibv_pd* domain, ReceiveQueue& receives,
             CompletionQueue& completions)
      : service(kind), pd(domain), queue(receives), cq(completions) {}

  const wire::Service service;
  ibv_pd* const pd;
  ReceiveQueue& queue;
  CompletionQueue& cq;
  std::unordered_map<uint64_t, RxFlow> flows;  // By id.
  TxEndpoint* replies = nullptr;               // The same queue pair's sending half.
  uint32_t number = 0;
  uint16_t port = 0;  // Of the RDMA CM; zero until it listens.
  uint32_t max_sge = 1;
  uint64_t incarnation = 0;

  FrameChannel* raw = nullptr;  // The channel for which the queue is reserved.

  // A flow earns a raw connection by sending alone, and in a way that gains nothing from frames.
  // The threshold is where its frames have cost about as much as a connection does.
  static constexpr uint32_t kFirstRawThreshold = 1024;
  const RxFlow* steady_flow = nullptr;  // It is only compared.
  uint32_t steadiness = 0;
  uint32_t raw_threshold = kFirstRawThreshold;

  virtual Admission admit(uint32_t recv_qpn, uint32_t source) = 0;
  // A message through this receive queue pair has failed a receive.
  virtual void note_bad_receive(uint32_t /*recv_qpn*/) {}
  // The device has refused RDMA through it.
  virtual void note_violation(uint32_t /*recv_qpn*/) {}

 protected:
  ~RxEndpoint() = default;
};

}  // namespace verbshim
