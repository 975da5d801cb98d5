// libfabric's reliable datagram endpoints over verbs: rxm on RC, and rxd on UD.
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

#include <cstring>
#include <stdexcept>

#include "tests/bench/link.h"

namespace verbshim::bench {
namespace {

void require(ssize_t result, const char* what) {
  if (result >= 0) return;
  throw std::runtime_error(std::string(what) + ": " + fi_strerror(static_cast<int>(-result)));
}

struct Closer {
  void operator()(auto* object) const { fi_close(&object->fid); }
};
template <class T>
using Fid = std::unique_ptr<T, Closer>;
using Info = Handle<fi_info, fi_freeinfo>;

// Calls `open` with the place for a new object.
template <class T>
Fid<T> make(const char* what, auto open) {
  T* object = nullptr;
  require(open(&object), what);
  return Fid<T>(object);
}

Info find_endpoint(const std::string& kind, Site site) {
  const Info hints(check(fi_allocinfo(), "fi_allocinfo"));
  hints->caps = FI_MSG;
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
  hints->fabric_attr->prov_name = strdup(("verbs;ofi_" + kind).c_str());
  hints->domain_attr->name = strdup((device_at(site) + (kind == "rxd" ? "-dgram" : "")).c_str());
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  if (kind == "rxm") hints->addr_format = FI_SOCKADDR_IN;
  fi_info* found = nullptr;
  require(fi_getinfo(FI_VERSION(1, 9), nullptr, nullptr, 0, hints.get(), &found), "fi_getinfo");
  return Info(found);
}

class LibfabricLink final : public Link {
 public:
  LibfabricLink(const std::string& kind, const LinkShape& shape)
      : Link(shape),
        memory_(size_t{shape.capacity} * (1 + shape.receives)),
        info_(find_endpoint(kind, shape.site)) {
    fill_payload({memory_.data(), shape.capacity}, kSeed);
    fabric_ = make<fid_fabric>(
        "fi_fabric", [&](auto out) { return fi_fabric(info_->fabric_attr, out, nullptr); });
    domain_ = make<fid_domain>(
        "fi_domain", [&](auto out) { return fi_domain(fabric_.get(), info_.get(), out, nullptr); });
    region_ = make<fid_mr>("fi_mr_reg", [&](auto out) {
      return fi_mr_reg(domain_.get(), memory_.data(), memory_.size(), FI_SEND | FI_RECV, 0, 0, 0,
                       out, nullptr);
    });
    cq_ = make<fid_cq>("fi_cq_open", [&](auto out) {
      fi_cq_attr attr{};
      attr.size = shape.window + shape.receives;
      attr.format = FI_CQ_FORMAT_MSG;
      return fi_cq_open(domain_.get(), &attr, out, nullptr);
    });
    addresses_ = make<fid_av>("fi_av_open", [&](auto out) {
      fi_av_attr attr{};
      return fi_av_open(domain_.get(), &attr, out, nullptr);
    });
    endpoint_ = make<fid_ep>("fi_endpoint", [&](auto out) {
      return fi_endpoint(domain_.get(), info_.get(), out, nullptr);
    });
    require(fi_ep_bind(endpoint_.get(), &addresses_->fid, 0), "fi_ep_bind");
    require(fi_ep_bind(endpoint_.get(), &cq_->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
    require(fi_enable(endpoint_.get()), "fi_enable");
    for (size_t i = 1; i <= shape.receives; ++i) post_receive(&memory_[i * shape.capacity]);
  }

  Card offer() override {
    Card card{};
    size_t length = card.bytes.size();
    require(fi_getname(&endpoint_->fid, card.bytes.data(), &length), "fi_getname");
    return card;
  }

  void accept(unsigned /*connection*/, const Card& peer) override {
    const int inserted =
        fi_av_insert(addresses_.get(), peer.bytes.data(), 1, &peers_.emplace_back(), 0, nullptr);
    require(inserted == 0 ? -FI_EINVAL : inserted, "fi_av_insert");
  }

  void poll() override {
    const ssize_t count = fi_cq_read(cq_.get(), batch_.data(), batch_.size());
    if (count == -FI_EAGAIN) return;
    require(count, "fi_cq_read");
    for (const fi_cq_msg_entry& entry : std::span(batch_.data(), count)) {
      if (auto* buffer = static_cast<uint8_t*>(entry.op_context)) {
        note_arrival({buffer, entry.len});
        post_receive(buffer);
      } else {
        note_sent();
      }
    }
  }

 private:
  bool post(unsigned connection, uint32_t length) override {
    const ssize_t result = fi_send(endpoint_.get(), memory_.data(), length,
                                   fi_mr_desc(region_.get()), peers_[connection], nullptr);
    if (result == -FI_EAGAIN) return false;
    require(result, "fi_send");
    return true;
  }

  void post_receive(uint8_t* buffer) {
    require(fi_recv(endpoint_.get(), buffer, shape_.capacity, fi_mr_desc(region_.get()),
                    FI_ADDR_UNSPEC, buffer),
            "fi_recv");
  }

  std::vector<uint8_t> memory_;  // The payload, then the receive buffers.
  Info info_;
  Fid<fid_fabric> fabric_;
  Fid<fid_domain> domain_;
  Fid<fid_mr> region_;
  Fid<fid_cq> cq_;
  Fid<fid_av> addresses_;
  Fid<fid_ep> endpoint_;
  std::vector<fi_addr_t> peers_;
  std::array<fi_cq_msg_entry, 2 * size_t{kBatch}> batch_{};
};

}  // namespace

std::unique_ptr<Link> make_libfabric_link(const std::string& kind, const LinkShape& shape) {
  return std::make_unique<LibfabricLink>(kind, shape);
}

}  // namespace verbshim::bench
