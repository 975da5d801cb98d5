#include "tests/unit/swarm.h"

#include <cstring>
#include <stdexcept>
#include <string>

namespace verbshim::test {
namespace {

struct Header {
  uint32_t from;
  uint32_t to;
  uint32_t sequence;
  uint32_t length;

  [[nodiscard]] uint64_t seed() const {
    return uint64_t{from} << 48 | uint64_t{to} << 32 | sequence;
  }
};
static_assert(sizeof(Header) == Swarm::kShortest);

uint64_t work_id(uint32_t endpoint, uint32_t index) { return uint64_t{endpoint} << 32 | index; }

void require(bool holds, const char* breach, uint32_t endpoint) {
  if (!holds) throw std::logic_error("endpoint " + std::to_string(endpoint) + ": " + breach);
}

}  // namespace

Swarm::Swarm(uint32_t hosts, uint32_t endpoints_per_host, uint32_t longest) {
  const ScopedEnv rd("VERBSHIM_RD", "require");
  for (uint32_t host = 0; host < hosts; ++host) {
    nodes_.push_back(
        std::make_unique<Node>(host, 2 * kDepth * endpoints_per_host, kGrhSize + longest));
  }
  for (uint32_t endpoint = 0; endpoint < hosts * endpoints_per_host; ++endpoint) {
    Qp made = make_qp(node(endpoint).device.pd(), {.type = IBV_QPT_UD,
                                                   .send_cq = node(endpoint).cq.get(),
                                                   .send_depth = kDepth,
                                                   .recv_depth = kDepth});
    activate_ud(made.get());
    const uint32_t number = made->qp_num;
    endpoints_.push_back({std::move(made), number});
    for (uint32_t index = kDepth; index < 2 * kDepth; ++index) post_receive(endpoint, index);
  }
}

// Each endpoint has kDepth slots to send from, then as many to receive into.
uint64_t Swarm::slot(uint32_t endpoint, uint32_t index) const {
  return endpoint / nodes_.size() * 2 * kDepth + index;
}

void Swarm::post_receive(uint32_t endpoint, uint32_t index) {
  post_recv(qp(endpoint), work_id(endpoint, index), node(endpoint).slot(slot(endpoint, index)));
}

bool Swarm::try_send(uint32_t from, uint32_t to, uint32_t length) {
  Endpoint& sender = endpoints_[from];
  if (sender.posted - sender.completed == kDepth) return false;
  Ah& ah = handles_[{&node(from), &node(to)}];
  if (!ah) ah = node(from).device.make_ah(node(to).device.gid());

  const uint32_t index = sender.posted++ % kDepth;
  const Header header{from, to, flows_[{from, to}].sent++, length};
  const auto bytes = node(from).bytes(slot(from, index), length);
  std::memcpy(bytes.data(), &header, sizeof header);
  fill_payload(bytes.subspan(sizeof header), header.seed());
  post_send(qp(from), {.id = work_id(from, index),
                       .sge = node(from).slot(slot(from, index), length),
                       .ah = ah.get(),
                       .qpn = endpoints_[to].number});
  ++sent_;
  return true;
}

void Swarm::send(uint32_t from, uint32_t to, uint32_t length) {
  for (Deadline deadline; !try_send(from, to, length);) {
    if (!poll()) deadline.pause("room in a send queue");
  }
}

void Swarm::check_receive(uint32_t endpoint, uint32_t index, const ibv_wc& wc) {
  require(wc.byte_len >= kGrhSize + sizeof(Header), "a message is too short", endpoint);
  const auto bytes = node(endpoint).bytes(slot(endpoint, index), wc.byte_len).subspan(kGrhSize);
  Header header{};
  std::memcpy(&header, bytes.data(), sizeof header);
  require(header.to == endpoint && header.from < size(), "a message went astray", endpoint);
  require(wc.src_qp == endpoints_[header.from].number, "src_qp is wrong", endpoint);
  require(header.length == bytes.size() && is_payload(bytes.subspan(sizeof header), header.seed()),
          "a message is damaged", endpoint);
  require(header.sequence == flows_[{header.from, endpoint}].received++,
          "a message was lost, doubled or overtaken", endpoint);
  ++received_;
  post_receive(endpoint, index);
}

bool Swarm::poll(Node& host) {
  std::array<ibv_wc, 32> done;
  const int count = ibv_poll_cq(host.cq.get(), done.size(), done.data());
  if (count < 0) throw_error(EIO, "ibv_poll_cq");
  for (const ibv_wc& wc : std::span(done).first(count)) {
    const auto endpoint = static_cast<uint32_t>(wc.wr_id >> 32);
    const auto index = static_cast<uint32_t>(wc.wr_id);
    if (wc.status != IBV_WC_SUCCESS) {
      throw std::runtime_error("endpoint " + std::to_string(endpoint) + ": " +
                               ibv_wc_status_str(wc.status));
    }
    if (index >= kDepth) {
      check_receive(endpoint, index, wc);
    } else {
      require(index == endpoints_[endpoint].completed++ % kDepth, "sends completed out of order",
              endpoint);
      ++completed_;
    }
  }
  return count != 0;
}

bool Swarm::poll() {
  bool any = false;
  for (const auto& host : nodes_) any = poll(*host) || any;
  return any;
}

void Swarm::drain() {
  for (Deadline deadline; received_ != sent_ || completed_ != sent_;) {
    if (poll()) {
      deadline = Deadline();
    } else if (!deadline.wait()) {
      const std::string state = "of " + std::to_string(sent_) + " messages, " +
                                std::to_string(received_) + " were received and " +
                                std::to_string(completed_) + " completed";
      throw_error(ETIMEDOUT, state.c_str());
    }
  }
}

}  // namespace verbshim::test
