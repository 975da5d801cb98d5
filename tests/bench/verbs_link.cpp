// Links over plain verbs. The kinds share one data path and differ only in how it is set up.
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <optional>
#include <stdexcept>

#include "tests/bench/link.h"
#include "tests/fabric/xrc_endpoint.h"

namespace verbshim::bench {
namespace {

struct Kind {
  std::string_view name;
  ibv_qp_type type;
  bool shares_receives;
  const char* setting;  // Turns the emulation on, with the next field. Null for the bare device.
  const char* value;
  const char* lend = "auto";
  const char* standby = "none";
};

constexpr std::array kKinds{
    Kind{"rc", IBV_QPT_RC, false, nullptr, nullptr},
    Kind{"ud", IBV_QPT_UD, false, nullptr, nullptr},
    Kind{"native", IBV_QPT_RC, true, nullptr, nullptr},
    Kind{"staged", IBV_QPT_RC, true, "VERBSHIM_SRQ", "always"},
    Kind{"lent", IBV_QPT_RC, true, "VERBSHIM_SRQ", "always", "always"},
    Kind{"rd", IBV_QPT_UD, false, "VERBSHIM_RD", "require"},
    Kind{"standby", IBV_QPT_UD, false, "VERBSHIM_RD", "require", "auto", "rxa"},
    Kind{"xrc", IBV_QPT_XRC_SEND, true, "VERBSHIM_XRC", "always"},
};

constexpr uint8_t kAckTimeout = 14;  // 67 ms, as perftest has it.
constexpr int kMostCompletions = 4096;

Settings settings_of(const Kind& kind) {
  Settings settings{{"VERBSHIM_SRQ", "off"},
                    {"VERBSHIM_RD", "off"},
                    {"VERBSHIM_XRC", "off"},
                    {"VERBSHIM_SRQ_LEND", kind.lend},
                    {"VERBSHIM_POOL_STANDBY", kind.standby}};
  if (kind.setting != nullptr) settings.emplace_back(kind.setting, kind.value);
  return settings;
}

struct Place {
  Address sender;
  Address receiver;  // Another queue pair only for XRC.
  uint32_t srq_number;
};

class VerbsLink final : public Link {
 public:
  VerbsLink(const Kind& kind, const LinkShape& shape)
      : Link(shape),
        kind_(kind),
        header_(kind.type == IBV_QPT_UD ? kGrhSize : 0),
        node_(shape.site, settings_of(kind)),
        payload_(node_.pd(), shape.capacity),
        send_cq_(node_.make_cq(static_cast<int>(shape.window))),
        own_receive_cq_(node_.make_cq(kMostCompletions)),
        receive_cq_(own_receive_cq_.get()) {
    // The plugin only warns of a standby that is missing, which would then look free of cost.
    if (kind.name == "standby") open_context(kind.standby);
    fill_payload(payload_.bytes(), kSeed);
    if (kind.type == IBV_QPT_XRC_SEND) {
      domain_ = private_domain(node_);
      target_.emplace(node_, domain_.get(), MailboxSpec{shape.receives, 1}, false);
      receive_cq_ = target_->inbox().cq();
      stock(target_->pd(), target_->srq(), nullptr);
    } else if (kind.shares_receives) {
      srq_ = node_.make_srq(shape.receives);
      stock(node_.pd(), srq_.get(), nullptr);
    }
  }

  Card offer() override {
    if (kind_.type != IBV_QPT_UD || senders_.empty()) add_queue_pair();
    Place place{};
    place.sender = place.receiver = address_of(senders_.back().get(), gid_index());
    if (target_) {
      place.receiver = address_of(receivers_.back().get(), gid_index());
      place.srq_number = target_->number();
    }
    Card card{};
    std::memcpy(card.bytes.data(), &place, sizeof place);
    return card;
  }

  void accept(unsigned connection, const Card& peer) override {
    Place place{};
    std::memcpy(&place, peer.bytes.data(), sizeof place);
    Route& route = routes_.emplace_back();
    route.request.opcode = IBV_WR_SEND;
    route.request.send_flags = IBV_SEND_SIGNALED;
    route.request.sg_list = &outgoing_;
    route.request.num_sge = 1;
    if (kind_.type == IBV_QPT_UD) {
      route.qp = senders_.front().get();
      route.ah = node_.route(place.receiver.gid);
      route.request.wr.ud = {route.ah.get(), place.receiver.qpn, kQkey};
      return;
    }
    route.qp = senders_.at(connection).get();
    route.request.qp_type.xrc.remote_srqn = place.srq_number;
    to_ready(route.qp, place.receiver, path_);
    if (target_) to_ready(receivers_.at(connection).get(), place.sender, path_);
  }

  void poll() override {
    for (const ibv_wc& wc : take(receive_cq_)) {
      Slot& slot = slots_[wc.wr_id];
      note_arrival({reinterpret_cast<uint8_t*>(slot.sge.addr) + header_, wc.byte_len - header_});
      post_receive(wc.wr_id);
    }
    const size_t done = is_sending() ? take(send_cq_.get()).size() : 0;
    for (size_t i = 0; i < done; ++i) note_sent();
  }

 private:
  struct Route {
    ibv_qp* qp = nullptr;
    Ah ah;
    ibv_send_wr request{};
  };

  struct Slot {
    ibv_sge sge;
    ibv_srq* srq;
    ibv_qp* qp;
  };

  bool post(unsigned connection, uint32_t length) override {
    Route& route = routes_[connection];
    outgoing_ = payload_.sge(0, length);
    ibv_send_wr* refused = nullptr;
    check(ibv_post_send(route.qp, &route.request, &refused), "ibv_post_send");
    return true;
  }

  void post_receive(uint64_t index) {
    const Slot& slot = slots_[index];
    if (slot.srq != nullptr) return post_recv(slot.srq, index, slot.sge);
    post_recv(slot.qp, index, slot.sge);
  }

  std::span<const ibv_wc> take(ibv_cq* cq) {
    const int count = ibv_poll_cq(cq, kBatch, batch_.data());
    if (count < 0) throw_error(EIO, "ibv_poll_cq");
    const std::span<const ibv_wc> taken(batch_.data(), count);
    for (const ibv_wc& wc : taken) {
      if (wc.status != IBV_WC_SUCCESS) throw std::runtime_error(ibv_wc_status_str(wc.status));
    }
    return taken;
  }

  void stock(ibv_pd* pd, ibv_srq* srq, ibv_qp* qp) {
    const size_t size = header_ + shape_.capacity;
    const Buffer& buffer = buffers_.emplace_back(pd, size * shape_.receives);
    for (size_t i = 0; i < shape_.receives; ++i) {
      slots_.push_back({buffer.sge(i * size, size), srq, qp});
      post_receive(slots_.size() - 1);
    }
  }

  void add_queue_pair() {
    senders_.push_back(make_qp(node_.pd(), {.type = kind_.type,
                                            .send_cq = send_cq_.get(),
                                            .recv_cq = target_ ? nullptr : receive_cq_,
                                            .srq = srq_.get(),
                                            .send_depth = shape_.window,
                                            .recv_depth = target_ ? 0 : shape_.receives}));
    ibv_qp* qp = senders_.back().get();
    if (kind_.type == IBV_QPT_UD) {
      activate_ud(qp);
    } else {
      to_init(qp);
    }
    if (target_) to_init(receivers_.emplace_back(make_receiver(domain_.get())).get());
    if (!kind_.shares_receives) stock(node_.pd(), nullptr, qp);
    if (senders_.size() == 1) confirm_who_serves();
  }

  // A plugin that failed to load would otherwise look free of cost.
  void confirm_who_serves() const {
    Dl_info library{};
    const bool plugin = dladdr(reinterpret_cast<void*>(node_.context()->ops.poll_cq), &library) &&
                        std::strstr(library.dli_fname, "libverbshim") != nullptr;
    if (plugin != (kind_.setting != nullptr)) {
      throw std::runtime_error(plugin ? "the plugin is in the way" : "the plugin is not in use");
    }
  }

  [[nodiscard]] LinkSpec usual_path() const {
    ibv_port_attr port{};
    check(ibv_query_port(node_.context(), kPort, &port), "ibv_query_port");
    return {.timeout = kAckTimeout, .mtu = port.active_mtu, .gid_index = gid_index()};
  }

  const Kind& kind_;
  const uint32_t header_;
  Node node_;
  const LinkSpec path_ = usual_path();
  Buffer payload_;
  Cq send_cq_;
  Cq own_receive_cq_;
  ibv_cq* receive_cq_;
  Domain domain_;
  std::optional<XrcTarget> target_;
  std::deque<Buffer> buffers_;
  std::vector<Slot> slots_;
  Srq srq_;
  std::vector<Route> routes_;
  std::vector<Qp> senders_;
  std::vector<Qp> receivers_;
  ibv_sge outgoing_{};
  std::array<ibv_wc, kBatch> batch_{};
};

}  // namespace

std::unique_ptr<Link> make_verbs_link(const std::string& kind, const LinkShape& shape) {
  const auto* found = std::ranges::find(kKinds, kind, &Kind::name);
  if (found == kKinds.end()) throw std::runtime_error("there is no such kind of link");
  return std::make_unique<VerbsLink>(*found, shape);
}

}  // namespace verbshim::bench
