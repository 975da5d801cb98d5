#include "tests/unit/pool/mock_peer.h"

namespace verbshim::test {
namespace {

constexpr uint16_t kFirstPoolPort = 20480;

template <class Handshake>
Handshake handshake_of(const CmEvent& event) {
  return wire::parse<Handshake>(std::as_bytes(std::span(event.data))).value();
}

}  // namespace

MockPeer::MockPeer() { cm_.listen(kFirstPoolPort + kNumber % 4); }

wire::Hello MockPeer::hello() const {
  return {.pool = kPool,
          .source_incarnation = kIncarnation,
          .source = kNumber,
          .target = program.qp->qp_num,
          .timeout_ms = 4000,
          .depth = MockLink::kDepth};
}

wire::Answer MockPeer::answer(wire::Status status) {
  return {.version = wire::kMaxVersion,
          .status = status,
          .depth = MockLink::kDepth,
          .pool = kPool,
          .incarnation = kIncarnation};
}

wire::Answer MockPeer::connect(const wire::Hello& request) {
  hang_up();
  link_.emplace(mock_);
  cm_.request(link_->qp(), 1, kFirstPoolPort + program.qp->qp_num % 4, encoded(request));
  link_->post_receives();
  const CmEvent event = cm_.next_event();
  if (event.type == RDMA_CM_EVENT_CONNECT_RESPONSE) cm_.establish(link_->qp());
  const auto reply = handshake_of<wire::Answer>(event);
  target_incarnation_ = reply.incarnation;
  return reply;
}

wire::Hello MockPeer::next_request() {
  for (;;) {
    const CmEvent event = cm_.next_event();
    if (event.type == RDMA_CM_EVENT_CONNECT_REQUEST) return handshake_of<wire::Hello>(event);
  }
}

void MockPeer::accept(const Bytes& reply) {
  link_.emplace(mock_);
  cm_.accept(link_->qp(), reply);
  link_->post_receives();
}

void MockPeer::await_hang_up() {
  for (Deadline deadline; !cm_.has_event() || cm_.next_event().type != RDMA_CM_EVENT_DISCONNECTED;
       deadline.pause("the pool to hang up")) {
    poll();
  }
}

wire::Open MockPeer::open(uint32_t sequence) const {
  return {.kind = wire::Kind::open,
          .service = wire::Service::rd,
          .stream = 0,
          .sequence = sequence,
          .flow = kFlow,
          .source_incarnation = kIncarnation,
          .target_incarnation = target_incarnation_,
          .source = kNumber,
          .target = program.qp->qp_num,
          .recv_qpn = 0,
          .reserved = 0};
}

void MockPeer::send_frame(const Bytes& records, uint8_t flags) {
  Bytes frame = link_->header(flags);
  frame.insert(frame.end(), records.begin(), records.end());
  link_->send(frame);
}

void MockPeer::acknowledge(uint32_t sequence) {
  send_frame(encoded(wire::Ack{wire::Kind::ack, wire::Status::ok, 0, sequence, 64}));
}

void MockPeer::post_receive(uint64_t id, uint32_t length) const {
  post_recv(program.qp.get(), id, program.node.slot(id, length));
}

void MockPeer::post_send(uint64_t id, unsigned flags) const {
  test::post_send(program.qp.get(), {.id = id,
                                     .sge = program.node.slot(id, 8),
                                     .flags = flags,
                                     .ah = to_mock_.get(),
                                     .qpn = kNumber});
}

void MockPeer::poll() {
  while (const auto wc = try_completion(program.node.cq.get())) completions_.push_back(*wc);
}

ibv_wc MockPeer::next_completion() {
  for (Deadline deadline; completions_.empty(); deadline.pause("a completion")) poll();
  const ibv_wc wc = completions_.front();
  completions_.pop_front();
  return wc;
}

bool MockPeer::has_no_completion() {
  clock.settle();
  poll();
  return completions_.empty();
}

}  // namespace verbshim::test
