// UCX's tagged messages over ud_verbs, which adds its own reliability to UD.
#include <ucp/api/ucp.h>

#include <cstring>
#include <stdexcept>

#include "tests/bench/link.h"

namespace verbshim::bench {
namespace {

void require(ucs_status_t status, const char* what) {
  if (status != UCS_OK)
    throw std::runtime_error(std::string(what) + ": " + ucs_status_string(status));
}

// Null if the operation is already complete.
void* started(ucs_status_ptr_t request, const char* what) {
  if (UCS_PTR_IS_ERR(request)) require(UCS_PTR_STATUS(request), what);
  return request;
}

Handle<ucp_context, ucp_cleanup> open_ud_verbs(Site site) {
  ucp_config_t* read = nullptr;
  require(ucp_config_read(nullptr, nullptr, &read), "ucp_config_read");
  const Handle<ucp_config_t, ucp_config_release> config(read);
  require(ucp_config_modify(read, "TLS", "ud_verbs"), "TLS");
  require(ucp_config_modify(read, "NET_DEVICES", (device_at(site) + ":1").c_str()), "NET_DEVICES");
  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES;
  params.features = UCP_FEATURE_TAG;
  ucp_context_h context = nullptr;
  require(ucp_init(&params, read, &context), "ucp_init");
  return Handle<ucp_context, ucp_cleanup>(context);
}

class UcxLink final : public Link {
 public:
  explicit UcxLink(const LinkShape& shape)
      : Link(shape),
        memory_(size_t{shape.capacity} * (1 + shape.receives)),
        context_(open_ud_verbs(shape.site)),
        receives_(shape.receives),
        sends_(shape.window) {
    fill_payload({memory_.data(), shape.capacity}, kSeed);
    const ucp_worker_params_t params{};
    ucp_worker_h worker = nullptr;
    require(ucp_worker_create(context_.get(), &params, &worker), "ucp_worker_create");
    worker_.reset(worker);
    for (size_t slot = 0; slot < receives_.size(); ++slot) post_receive(slot);
  }

  ~UcxLink() override {
    for (void* request : receives_) {
      ucp_request_cancel(worker_.get(), request);
      ucp_request_free(request);
    }
  }

  Card offer() override {
    ucp_address_t* address = nullptr;
    size_t length = 0;
    require(ucp_worker_get_address(worker_.get(), &address, &length), "ucp_worker_get_address");
    Card card{};
    if (length <= card.bytes.size()) std::memcpy(card.bytes.data(), address, length);
    ucp_worker_release_address(worker_.get(), address);
    if (length > card.bytes.size()) throw_error(EOVERFLOW, "UCX's address");
    return card;
  }

  // The worker destroys its endpoints.
  void accept(unsigned /*connection*/, const Card& peer) override {
    ucp_ep_params_t params{};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    params.address = reinterpret_cast<const ucp_address_t*>(peer.bytes.data());
    require(ucp_ep_create(worker_.get(), &params, &peers_.emplace_back()), "ucp_ep_create");
  }

  // Messages match in order, so only the oldest request of each kind is tested.
  void poll() override {
    ucp_worker_progress(worker_.get());
    for (ucp_tag_recv_info_t info;;) {
      const size_t slot = received() % receives_.size();
      if (!is_over(ucp_tag_recv_request_test(receives_[slot], &info))) break;
      note_arrival({buffer(slot), info.length});
      ucp_request_free(receives_[slot]);
      post_receive(slot);
    }
    for (; is_sending(); ++oldest_send_) {
      void* request = sends_[oldest_send_ % sends_.size()];
      if (request != nullptr && !is_over(ucp_request_check_status(request))) break;
      if (request != nullptr) ucp_request_free(request);
      note_sent();
    }
  }

 private:
  static bool is_over(ucs_status_t status) {
    if (status == UCS_INPROGRESS) return false;
    require(status, "a request");
    return true;
  }

  bool post(unsigned connection, uint32_t length) override {
    const ucp_request_param_t params{};
    sends_[sent() % sends_.size()] = started(
        ucp_tag_send_nbx(peers_[connection], memory_.data(), length, 0, &params), "ucp_tag_send");
    return true;
  }

  uint8_t* buffer(size_t slot) { return &memory_[(1 + slot) * shape_.capacity]; }

  void post_receive(size_t slot) {
    ucp_request_param_t params{};
    params.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    receives_[slot] = started(
        ucp_tag_recv_nbx(worker_.get(), buffer(slot), shape_.capacity, 0, ~ucp_tag_t{0}, &params),
        "ucp_tag_recv");
  }

  std::vector<uint8_t> memory_;  // The payload, then the receive buffers.
  Handle<ucp_context, ucp_cleanup> context_;
  Handle<ucp_worker, ucp_worker_destroy> worker_;
  std::vector<ucp_ep_h> peers_;
  std::vector<void*> receives_;  // Rings of requests.
  std::vector<void*> sends_;
  uint64_t oldest_send_ = 0;
};

}  // namespace

std::unique_ptr<Link> make_ucx_link(const LinkShape& shape) {
  return std::make_unique<UcxLink>(shape);
}

}  // namespace verbshim::bench
