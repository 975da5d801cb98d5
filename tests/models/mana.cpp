// Microsoft's MANA, from rdma-core's providers/mana and Linux 6.12's drivers/infiniband/hw/mana.
// The firmware sets the limits, so those here are guesses.
#include "tests/models/transport.h"

namespace model {
namespace {

constexpr uint32_t kDriverId = 20;
constexpr uint32_t kUnit = 32;  // WQEs are whole numbers of these.
constexpr uint32_t kCqeBytes = 64;
constexpr uint32_t kMaxWr = 1 << 15;
constexpr uint32_t kMaxSge = 15;
constexpr uint32_t kPsnMask = 0xffffff;
constexpr uint32_t kRollbackBytes = 16;  // Behind the send ring.

enum Doorbell : uint64_t { kSends = 0, kReceives = 0x400, kArmPsn = 0x408, kCq = 0x800 };
enum WqeType : uint32_t {
  kSend = 2,
  kSendWithImmediate = 3,
  kWrite = 5,
  kWriteWithImmediate = 6,
  kRead = 7
};
enum CqeType : uint32_t {
  kGotSend = 3,
  kGotSendWithImmediate = 4,
  kGotWrite = 6,
  kAcknowledged = 7,
  kError = 34
};

// A queue pair has four rings, whose numbers differ from its own in the low two bits.
struct CreateQpRequest {
  std::array<uint64_t, 4> rings;
  std::array<uint32_t, 4> bytes;
};
enum Ring { kRequests, kResponses, kReadData, kMessages };

uint32_t error_code(ibv_wc_status status, bool is_receive) {
  switch (status) {
    case IBV_WC_LOC_LEN_ERR:
      return 0x102;
    case IBV_WC_LOC_PROT_ERR:
      return is_receive ? 0x1c3 : 0x207;
    case IBV_WC_REM_INV_REQ_ERR:
      return 0x161;
    case IBV_WC_REM_ACCESS_ERR:
      return 0x162;
    case IBV_WC_REM_OP_ERR:
      return 0x163;
    case IBV_WC_RNR_RETRY_EXC_ERR:
      return 0x164;
    case IBV_WC_RETRY_EXC_ERR:
      return 0x1c6;
    default:
      return 0x1c7;  // The queue was disabled with work on it.
  }
}

bool psn_reaches(uint32_t psn, uint32_t mark) { return ((psn - mark) & kPsnMask) < kPsnMask / 2; }

class ManaCq final : public Cq {
 public:
  int create(const DriverData& data) override {
    if (entries > kMaxWr) return EINVAL;
    ring_ = data.request<uint64_t>();
    data.respond(number);
    return 0;
  }

  // The owner bits count the passes, so the provider itself sees an overflow.
  void add(const std::array<uint32_t, 5>& words, uint32_t ring_number, bool is_send_ring) {
    const uint64_t place = ring_ + written_ % entries * kCqeBytes;
    const auto pass = static_cast<uint32_t>(1 + written_++ / entries);
    store(place, words);
    store_last(place + kCqeBytes - 4, pass << 29 | (is_send_ring ? 1U << 24 : 0) | ring_number);
    signal(true);
  }

 private:
  uint64_t ring_ = 0;
  uint64_t written_ = 0;
};

struct WorkQueue {
  uint64_t ring = 0;
  uint32_t bytes = 0;
  uint32_t posted = 0;  // These two count bytes.
  uint32_t taken = 0;
  bool error_reported = false;

  template <class T>
  [[nodiscard]] T field(uint32_t offset) const {
    return load<T>(ring + (taken + offset) % bytes);
  }

  // Takes the WQE whose `count` SGEs begin at `offset`.
  std::vector<ibv_sge> take(uint32_t offset, uint32_t count) {
    std::vector<ibv_sge> sges;
    for (; count != 0; --count, offset += 16) {
      sges.push_back(
          {field<uint64_t>(offset), field<uint32_t>(offset + 12), field<uint32_t>(offset + 8)});
    }
    taken += (offset + kUnit - 1) / kUnit * kUnit;
    return sges;
  }

  std::vector<ibv_sge> take_receive() { return take(16, bits(field<uint32_t>(4), 7, 0)); }
};

class ManaQp final : public Qp {
 public:
  // Neither the provider nor the driver reads max_inline_data.
  int create(const DriverData& data) override {
    if (cap.max_send_wr > kMaxWr || cap.max_recv_wr > kMaxWr || cap.max_send_sge > kMaxSge ||
        cap.max_recv_sge > kMaxSge) {
      return EINVAL;
    }
    const auto request = data.request<CreateQpRequest>();
    for (size_t i = 0; i < queues.size(); ++i) queues[i] = {request.rings[i], request.bytes[i]};
    queues[kRequests].bytes -= kRollbackBytes;
    number *= 4;
    data.respond(std::array{number, number + 1, number + 1, number});
    return 0;
  }

  std::optional<SendWqe> fetch_send() override {
    WorkQueue& queue = queues[kRequests];
    if (queue.taken == queue.posted) return std::nullopt;
    const auto words = queue.field<std::array<uint32_t, 8>>(0);
    const auto wqe_type = bits(words[2], 4, 0);
    SendWqe wqe;
    wqe.opcode = wqe_type == kSend                 ? IBV_WR_SEND
                 : wqe_type == kSendWithImmediate  ? IBV_WR_SEND_WITH_IMM
                 : wqe_type == kWrite              ? IBV_WR_RDMA_WRITE
                 : wqe_type == kWriteWithImmediate ? IBV_WR_RDMA_WRITE_WITH_IMM
                                                   : IBV_WR_RDMA_READ;
    wqe.solicited = bits(words[2], 7, 7) != 0;
    wqe.position = bits(words[2], 31, 8);  // Its first PSN.
    wqe.remote_address = uint64_t{words[4]} << 32 | words[5];
    wqe.rkey = words[6];
    // A write's immediate data takes the place of the first SGE.
    const bool is_long = wqe_type == kWriteWithImmediate;
    wqe.immediate = htonl(is_long ? queue.field<uint32_t>(kUnit) : words[4]);
    wqe.sges = queue.take(is_long ? kUnit + 16 : kUnit, bits(words[1], 7, 0));
    if (wqe_type == kRead) wqe.sges = queues[kReadData].take_receive();
    uint64_t length = 0;
    for (const ibv_sge& sge : wqe.sges) length += sge.length;
    const uint64_t mtu = bits(words[1], 29, 16);
    wqe.detail = (wqe.position + std::max<uint64_t>(1, (length + mtu - 1) / mtu) - 1) & kPsnMask;
    return wqe;
  }

  std::optional<RecvWqe> fetch_receive() override {
    WorkQueue& queue = queues[kMessages];
    if (queue.taken == queue.posted) return std::nullopt;
    const uint32_t position = queue.taken;
    return RecvWqe{queue.take_receive(), position};
  }

  void complete_send(const SendWqe& wqe, ibv_wc_status status) override {
    if (status != IBV_WC_SUCCESS) return report_error(kRequests, wqe.position, status);
    acknowledged_ = wqe.detail;
    report_acknowledgement();
  }

  void complete_receive(const RecvWqe& wqe, const Arrival& arrival, ibv_wc_status status) override {
    if (status != IBV_WC_SUCCESS) return report_error(kMessages, 0, status);
    const CqeType cqe_type = arrival.opcode == IBV_WR_SEND            ? kGotSend
                             : arrival.opcode == IBV_WR_SEND_WITH_IMM ? kGotSendWithImmediate
                                                                      : kGotWrite;
    static_cast<ManaCq*>(recv_cq)->add(
        {cqe_type, arrival.length, 0, ntohl(arrival.immediate), wqe.position}, number, false);
  }

  void reset() override {
    for (WorkQueue& queue : queues) queue = {queue.ring, queue.bytes};
    armed_psn_ = acknowledged_ = std::nullopt;
  }

  // Sends have no CQEs of their own. The provider asks for one when a PSN has been acknowledged.
  void arm_psn(uint32_t psn) {
    armed_psn_ = psn;
    report_acknowledgement();
  }

  std::array<WorkQueue, 4> queues;

 private:
  void report_acknowledgement() {
    if (state == IBV_QPS_ERR || !armed_psn_ || !acknowledged_ ||
        !psn_reaches(*acknowledged_, *armed_psn_)) {
      return;
    }
    armed_psn_.reset();
    static_cast<ManaCq*>(send_cq)->add({kAcknowledged, 0, *acknowledged_}, number + 1, false);
  }

  // The provider flushes the rest of the queue.
  void report_error(Ring ring, uint32_t psn, ibv_wc_status status) {
    if (std::exchange(queues[ring].error_reported, true)) return;
    const bool is_send = ring == kRequests;
    static_cast<ManaCq*>(is_send ? send_cq : recv_cq)
        ->add({kError | error_code(status, !is_send) << 8, 0, psn}, number, is_send);
  }

  std::optional<uint32_t> armed_psn_;
  std::optional<uint32_t> acknowledged_;
};

class Mana final : public Adapter {
 public:
  using Adapter::Adapter;

  [[nodiscard]] std::unique_ptr<Cq> make_cq() const override { return std::make_unique<ManaCq>(); }
  [[nodiscard]] std::unique_ptr<Qp> make_qp() const override { return std::make_unique<ManaQp>(); }

  void ring_doorbell(Host& host, uint64_t offset, uint64_t value) const override {
    const auto ring_number = static_cast<uint32_t>(bits(value, 23, 0));
    const auto argument = static_cast<uint32_t>(bits(value, 63, 32));
    if (offset == kCq) {
      Cq* cq = host.find_cq(ring_number);
      if (cq != nullptr && bits(value, 63, 63) != 0) cq->arm(false);
      return;
    }
    auto* qp = static_cast<ManaQp*>(host.find_qp(ring_number & ~3U));
    if (qp == nullptr) return;
    if (offset == kArmPsn) return qp->arm_psn(argument);
    qp->queues[offset == kSends       ? kRequests
               : ring_number % 4 == 0 ? kMessages
                                      : kReadData]
        .posted = argument;
    run(*qp);
  }
};

}  // namespace

std::unique_ptr<Adapter> make_mana() {
  return std::make_unique<Mana>(Profile{
      .driver_id = kDriverId,
      .abi_version = 1,
      .vendor_id = 0,
      .part_id = 0,
      .max_qp_wr = kMaxWr,
      .max_sge = kMaxSge,
      .max_sge_rd = kMaxSge,
      .max_cqe = kMaxWr,
      .capability_flags = IBV_DEVICE_RC_RNR_NAK_GEN,
      .region_access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ});
}

}  // namespace model
