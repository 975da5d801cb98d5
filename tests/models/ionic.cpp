// AMD's Pollara, from rdma-core's providers/ionic, with version 1 of its WQEs and one DMA engine.
// The firmware sets the limits, so those here are guesses.
#include "tests/models/transport.h"

namespace model {
namespace {

constexpr uint32_t kDriverId = 21;
constexpr uint32_t kMaxDepth = 0xffff;
constexpr uint32_t kSpareCqEntries = 100;  // The provider adds these to every CQ.
constexpr uint32_t kPayloadOffset = 32;

// Each kind of queue has one word of the doorbell page.
enum QueueType : uint8_t { kSendQueue = 1, kReceiveQueue, kCompletionQueue };
enum CqeType : uint32_t { kReceived = 1, kAcknowledged, kDoneLocally };
enum Flag : uint32_t { kSolicited = 2, kInline = 4, kSignalled = 8 };

constexpr std::array kOpcodes{IBV_WR_SEND,      IBV_WR_SEND_WITH_INV, IBV_WR_SEND_WITH_IMM,
                              IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE,    IBV_WR_RDMA_WRITE_WITH_IMM};
// In the order of the adapter's codes.
constexpr std::array kStatuses{
    IBV_WC_SUCCESS,          IBV_WC_LOC_LEN_ERR,    IBV_WC_LOC_QP_OP_ERR, IBV_WC_LOC_PROT_ERR,
    IBV_WC_WR_FLUSH_ERR,     IBV_WC_MW_BIND_ERR,    IBV_WC_BAD_RESP_ERR,  IBV_WC_LOC_ACCESS_ERR,
    IBV_WC_REM_INV_REQ_ERR,  IBV_WC_REM_ACCESS_ERR, IBV_WC_REM_OP_ERR,    IBV_WC_RETRY_EXC_ERR,
    IBV_WC_RNR_RETRY_EXC_ERR};

// The kernel's headers in Debian 12 are older than this driver.
struct RingDescription {
  uint64_t address;
  uint32_t bytes;
  uint16_t mask;
  uint8_t depth_log2;
  uint8_t stride_log2;

  [[nodiscard]] uint64_t entry(uint64_t index) const {
    return address + ((index & mask) << stride_log2);
  }
};

struct ContextResponse {
  uint32_t reserved = 0;
  uint32_t page_shift = 12;
  uint64_t doorbell_offset = 0;
  uint16_t version = 1;
  uint8_t qp_opcodes = 11;
  uint8_t admin_opcodes = 0;
  std::array<uint8_t, 4> queue_types{kSendQueue, kReceiveQueue, kCompletionQueue, 0};
  uint8_t max_stride_log2 = 9;
  uint8_t max_speculative_sges = 0;
  uint8_t dma_engines = 1;
  std::array<uint8_t, 13> unused{};
};

// A CQE as big-endian words, but for the WQE's index.
struct Cqe {
  CqeType type;
  ibv_wc_status status;
  uint32_t index = 0;
  uint32_t messages_acknowledged = 0;
  Arrival arrival{};
};

class IonicCq final : public Cq {
 public:
  int create(const DriverData& data) override {
    constexpr uint32_t kFirstDmaEngine = 1;
    ring_ = data.request<RingDescription>();
    data.respond(std::array<uint32_t, 4>{number, 0, kFirstDmaEngine, 0});
    return 0;
  }

  void add(const Qp& qp, const Cqe& cqe) {
    const Arrival& arrival = cqe.arrival;
    std::array<uint32_t, 7> words{};
    if (cqe.type == kReceived) {
      const uint32_t operation = arrival.opcode == IBV_WR_SEND            ? 0
                                 : arrival.opcode == IBV_WR_SEND_WITH_IMM ? 2
                                                                          : 3;
      words = {cqe.index, 0, htonl(operation << 24 | arrival.source_qp), 0, 0, arrival.immediate};
    } else {
      words = {0, htonl(cqe.messages_acknowledged), 0, 0, cqe.index};
    }
    const bool failed = cqe.status != IBV_WC_SUCCESS;
    words[6] = htonl(failed ? std::ranges::find(kStatuses, cqe.status) - kStatuses.begin()
                            : arrival.length);
    const uint64_t place = ring_.entry(written_);
    const uint32_t colour = (written_++ >> ring_.depth_log2) % 2 == 0 ? 1 : 0;
    store(place, words);
    store_last(place + sizeof words,
               htonl(qp.number << 8 | cqe.type << 5 | (failed ? 2 : 0) | colour));
    signal(arrival.solicited || failed);
  }

 private:
  RingDescription ring_{};
  uint64_t written_ = 0;
};

struct WorkQueue {
  RingDescription ring{};
  uint32_t posted = 0;
  uint32_t taken = 0;
  bool error_reported = false;

  // Returns the address of the next WQE, or 0.
  uint64_t take() {
    if (taken == posted) return 0;
    return ring.entry(std::exchange(taken, (taken + 1) & ring.mask));
  }
};

uint32_t word_at(uint64_t address) { return ntohl(load<uint32_t>(address)); }
uint64_t address_at(uint64_t address) { return be64toh(load<uint64_t>(address)); }

std::vector<ibv_sge> sges_of(uint64_t wqe) {
  std::vector<ibv_sge> sges;
  for (uint64_t at = wqe + kPayloadOffset; sges.size() < load<uint8_t>(wqe + 9); at += 16) {
    sges.push_back({address_at(at), word_at(at + 8), word_at(at + 12)});
  }
  return sges;
}

class IonicQp final : public Qp {
 public:
  int create(const DriverData& data) override {
    const auto rings = data.request<std::array<RingDescription, 2>>();
    sends.ring = rings[0];
    receives.ring = rings[1];
    data.respond(std::array<uint32_t, 6>{number});
    return 0;
  }

  std::optional<SendWqe> fetch_send() override {
    const uint64_t place = sends.take();
    if (place == 0) return std::nullopt;
    const uint32_t flags = ntohs(load<uint16_t>(place + 10));
    const auto opcode = load<uint8_t>(place + 8);
    if (opcode >= kOpcodes.size() || kOpcodes[opcode] == IBV_WR_SEND_WITH_INV) {
      die("the ionic model has no atomics or memory windows");
    }
    SendWqe wqe;
    wqe.opcode = kOpcodes[opcode];
    wqe.position = load<uint32_t>(place);
    wqe.signalled = (flags & kSignalled) != 0;
    wqe.solicited = (flags & kSolicited) != 0;
    wqe.immediate = load<uint32_t>(place + 12);
    wqe.remote_address = address_at(place + 16);
    wqe.ah = word_at(place + 16);
    wqe.remote_qp = word_at(place + 20);
    wqe.rkey = wqe.qkey = word_at(place + 24);
    wqe.sges = sges_of(place);
    if ((flags & kInline) != 0) {
      const auto* data = reinterpret_cast<const uint8_t*>(place + kPayloadOffset);
      wqe.inline_data.assign(data, data + word_at(place + 28));
    }
    return wqe;
  }

  std::optional<RecvWqe> fetch_receive() override {
    const uint64_t place = receives.take();
    if (place == 0) return std::nullopt;
    return RecvWqe{sges_of(place), load<uint32_t>(place)};
  }

  // On RC one CQE acknowledges every message up to its own. After an error the provider flushes.
  void complete_send(const SendWqe& wqe, ibv_wc_status status) override {
    if (sends.error_reported) return;
    sends.error_reported = status != IBV_WC_SUCCESS;
    auto& cq = *static_cast<IonicCq*>(send_cq);
    const bool is_local =
        type == IBV_QPT_UD || status == IBV_WC_WR_FLUSH_ERR || status == IBV_WC_LOC_PROT_ERR;
    if (is_local) {
      if (reported_ != acknowledged_)
        cq.add(*this, {kAcknowledged, IBV_WC_SUCCESS, 0, reported_ = acknowledged_});
      return cq.add(*this, {kDoneLocally, status, wqe.position});
    }
    ++acknowledged_;
    if (wqe.signalled || status != IBV_WC_SUCCESS) {
      cq.add(*this, {kAcknowledged, status, 0, reported_ = acknowledged_});
    }
  }

  void complete_receive(const RecvWqe& wqe, const Arrival& arrival, ibv_wc_status status) override {
    if (receives.error_reported) return;
    receives.error_reported = status != IBV_WC_SUCCESS;
    static_cast<IonicCq*>(recv_cq)->add(*this, {kReceived, status, wqe.position, 0, arrival});
  }

  void reset() override {
    sends = {sends.ring};
    receives = {receives.ring};
    acknowledged_ = reported_ = 0;
  }

  WorkQueue sends;
  WorkQueue receives;

 private:
  uint32_t acknowledged_ = 0;
  uint32_t reported_ = 0;
};

class Ionic final : public Adapter {
 public:
  using Adapter::Adapter;

  void open_context(const DriverData& data) const override { data.respond(ContextResponse{}); }
  [[nodiscard]] std::unique_ptr<Cq> make_cq() const override { return std::make_unique<IonicCq>(); }
  [[nodiscard]] std::unique_ptr<Qp> make_qp() const override { return std::make_unique<IonicQp>(); }

  void ring_doorbell(Host& host, uint64_t offset, uint64_t value) const override {
    const auto queue = static_cast<uint32_t>(bits(value, 47, 24));
    const uint64_t queue_type = offset / sizeof(uint64_t);
    if (queue_type == kCompletionQueue) {
      // With neither bit it only says how far the provider has read.
      Cq* cq = host.find_cq(queue);
      if (cq != nullptr && bits(value, 17, 16) != 0) cq->arm(bits(value, 17, 17) != 0);
    } else if (auto* qp = static_cast<IonicQp*>(host.find_qp(queue))) {
      (queue_type == kSendQueue ? qp->sends : qp->receives).posted = bits(value, 15, 0);
      run(*qp);
    }
  }
};

}  // namespace

std::unique_ptr<Adapter> make_ionic() {
  return std::make_unique<Ionic>(Profile{.driver_id = kDriverId,
                                         .abi_version = 1,
                                         .vendor_id = 0x1dd8,
                                         .part_id = 0x1002,
                                         .has_ud = true,
                                         .max_qp_wr = kMaxDepth,
                                         .max_sge = 16,
                                         .max_sge_rd = 16,
                                         .max_cqe = kMaxDepth - kSpareCqEntries,
                                         .capability_flags = IBV_DEVICE_RC_RNR_NAK_GEN});
}

}  // namespace model
