// Alibaba's eRDMA, from rdma-core's providers/erdma and Linux 6.12's drivers/infiniband/hw/erdma.
#include <rdma/erdma-abi.h>
#include <rdma/ib_user_ioctl_verbs.h>

#include <bit>

#include "tests/models/transport.h"

namespace model {
namespace {

constexpr uint32_t kBlock = 32;  // A send WQE is one to four of these; a receive WQE or CQE is one.
constexpr uint32_t kPage = 4096;
constexpr uint32_t kMaxWr = 8192;
constexpr uint32_t kMaxCqe = 1 << 20;
// Each kind of doorbell has a page.
enum Doorbell : uint64_t { kSendPage, kReceivePage, kCqPage };

enum Opcode : uint32_t {
  kWrite = 0,
  kRead = 1,
  kSend = 2,
  kSendWithImmediate = 3,
  kReceive = 4,
  kReceiveOfWrite = 5,
  kWriteWithImmediate = 9,
  kReceiveWithImmediate = 12,
};

// The adapter has no code for a message that is too long, or for the peer's faults.
uint32_t syndrome_of(ibv_wc_status status, bool is_receive) {
  if (status == IBV_WC_SUCCESS) return 0;
  if (status == IBV_WC_WR_FLUSH_ERR) return 15;
  if (status == IBV_WC_LOC_PROT_ERR) return is_receive ? 3 : 10;
  return 1;
}

class ErdmaCq final : public Cq {
 public:
  int create(const DriverData& data) override {
    if (entries > kMaxCqe) return EINVAL;
    ring_ = data.request<erdma_ureq_create_cq>().qbuf_va;
    data.respond(erdma_uresp_create_cq{number, entries});
    return 0;
  }

  void add(const Qp& qp, uint32_t opcode, uint32_t index, bool is_receive, const Arrival& arrival,
           ibv_wc_status status) {
    const uint64_t place = ring_ + written_ % entries * kBlock;
    const uint32_t owner = written_++ / entries % 2 == 0 ? 1 : 0;
    store(place + 4, std::array{htonl(index), htonl(qp.number), ntohl(arrival.immediate),
                                htonl(arrival.length)});
    store_last(place, htonl(owner << 31 | opcode << 16 | (is_receive ? 1 << 8 : 0) |
                            syndrome_of(status, is_receive)));
    signal(arrival.solicited || status != IBV_WC_SUCCESS);
  }

 private:
  uint64_t ring_ = 0;
  uint64_t written_ = 0;
};

class ErdmaQp final : public Qp {
 public:
  int create(const DriverData& data) override {
    if (cap.max_send_wr == 0 || cap.max_send_wr > kMaxWr || cap.max_recv_wr == 0 ||
        cap.max_recv_wr > kMaxWr || cap.max_send_sge > 6 || cap.max_recv_sge > 1 ||
        cap.max_inline_data > 96) {
      return EINVAL;
    }
    send_ring_ = data.request<erdma_ureq_create_qp>().qbuf_va;
    send_blocks_ = std::bit_ceil(4 * cap.max_send_wr);
    receive_blocks_ = std::bit_ceil(cap.max_recv_wr);
    receive_offset_ = std::max(send_blocks_ * kBlock, kPage);
    // Its idle state is what a query calls INIT.
    state = attr.qp_state = IBV_QPS_INIT;
    data.respond(erdma_uresp_create_qp{number, send_blocks_, receive_blocks_, receive_offset_});
    return 0;
  }

  std::optional<SendWqe> fetch_send() override {
    if (sends_taken_ == sends_posted) return std::nullopt;
    const auto header = field<uint64_t>(0);
    SendWqe wqe;
    wqe.position = sends_taken_;
    wqe.detail = bits(header, 31, 27);
    wqe.signalled = bits(header, 22, 22) != 0;
    wqe.solicited = bits(header, 23, 23) != 0;
    wqe.immediate = field<uint32_t>(8);
    const ibv_sge sink{field<uint64_t>(20), field<uint32_t>(12), field<uint32_t>(16)};
    if (wqe.detail == kRead) {
      const auto source = field<ibv_sge>(kBlock);
      wqe.opcode = IBV_WR_RDMA_READ;
      wqe.sges = {sink};
      wqe.remote_address = source.addr;
      wqe.rkey = source.lkey;
    } else if (wqe.detail == kSend || wqe.detail == kSendWithImmediate) {
      wqe.opcode = wqe.detail == kSend ? IBV_WR_SEND : IBV_WR_SEND_WITH_IMM;
      read_payload(wqe, header, 16);
    } else if (wqe.detail == kWrite || wqe.detail == kWriteWithImmediate) {
      wqe.opcode = wqe.detail == kWrite ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_WRITE_WITH_IMM;
      wqe.remote_address = sink.addr;
      wqe.rkey = sink.lkey;
      read_payload(wqe, header, kBlock);
    } else {
      die("the erdma model has no atomics or invalidation");
    }
    sends_taken_ += 1 + bits(header, 54, 52);
    return wqe;
  }

  std::optional<RecvWqe> fetch_receive() override {
    if (receives_taken_ == receives_posted) return std::nullopt;
    const uint64_t place =
        send_ring_ + receive_offset_ + receives_taken_ % receive_blocks_ * kBlock;
    return RecvWqe{{load<ibv_sge>(place + 16)}, receives_taken_++};
  }

  void complete_send(const SendWqe& wqe, ibv_wc_status status) override {
    if (!wqe.signalled && status == IBV_WC_SUCCESS) return;
    static_cast<ErdmaCq*>(send_cq)->add(*this, wqe.detail, wqe.position, false, {}, status);
  }

  void complete_receive(const RecvWqe& wqe, const Arrival& arrival, ibv_wc_status status) override {
    const Opcode opcode = arrival.opcode == IBV_WR_SEND            ? kReceive
                          : arrival.opcode == IBV_WR_SEND_WITH_IMM ? kReceiveWithImmediate
                                                                   : kReceiveOfWrite;
    static_cast<ErdmaCq*>(recv_cq)->add(*this, opcode, wqe.position, true, arrival, status);
  }

  uint16_t sends_posted = 0;
  uint16_t receives_posted = 0;

 private:
  // A WQE may wrap round the end of the ring, between two of its blocks.
  template <class T>
  [[nodiscard]] T field(uint32_t offset) const {
    return load<T>(send_ring_ + (sends_taken_ * kBlock + offset) % (send_blocks_ * kBlock));
  }

  void read_payload(SendWqe& wqe, uint64_t header, uint32_t offset) const {
    for (uint32_t i = 0; i < bits(header, 63, 56); ++i) {
      if (bits(header, 25, 25) != 0) {
        wqe.inline_data.push_back(field<uint8_t>(offset + i));
      } else {
        wqe.sges.push_back(field<ibv_sge>(offset + i * sizeof(ibv_sge)));
      }
    }
  }

  uint64_t send_ring_ = 0;
  uint32_t send_blocks_ = 0;
  uint32_t receive_blocks_ = 0;
  uint32_t receive_offset_ = 0;
  uint16_t sends_taken_ = 0;
  uint16_t receives_taken_ = 0;
};

class Erdma final : public Adapter {
 public:
  using Adapter::Adapter;

  void open_context(const DriverData& data) const override {
    erdma_uresp_alloc_ctx response{};
    response.sdb = kSendPage * kPage;
    response.rdb = kReceivePage * kPage;
    response.cdb = kCqPage * kPage;
    data.respond(response);
  }

  [[nodiscard]] std::unique_ptr<Cq> make_cq() const override { return std::make_unique<ErdmaCq>(); }
  [[nodiscard]] std::unique_ptr<Qp> make_qp() const override { return std::make_unique<ErdmaQp>(); }

  void ring_doorbell(Host& host, uint64_t offset, uint64_t value) const override {
    if (offset / kPage == kCqPage) {
      if (Cq* cq = host.find_cq(bits(value, 55, 32))) cq->arm(bits(value, 30, 30) != 0);
      return;
    }
    auto* qp = static_cast<ErdmaQp*>(host.find_qp(bits(value, 51, 32)));
    if (qp == nullptr) return;
    (offset / kPage == kSendPage ? qp->sends_posted : qp->receives_posted) = bits(value, 15, 0);
    run(*qp);
  }
};

}  // namespace

std::unique_ptr<Adapter> make_erdma() {
  return std::make_unique<Erdma>(Profile{.driver_id = RDMA_DRIVER_ERDMA,
                                         .abi_version = ERDMA_ABI_VERSION,
                                         .vendor_id = 0x1ded,
                                         .part_id = 0x107f,
                                         .is_iwarp = true,
                                         .max_qp_wr = kMaxWr,
                                         .max_sge = 1,
                                         .max_sge_rd = 1,
                                         .max_cqe = kMaxCqe,
                                         .capability_flags = IBV_DEVICE_MEM_MGT_EXTENSIONS,
                                         .reset = Reset::ignored_once_connected,
                                         .enforces_access_flags = false});
}

}  // namespace model
