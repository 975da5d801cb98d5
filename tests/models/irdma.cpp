// Intel's E810, from rdma-core's providers/irdma and Linux 6.12's drivers/infiniband/hw/irdma.
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/irdma-abi.h>

#include "tests/models/transport.h"

namespace model {
namespace {

constexpr uint32_t kQuantum = 32;  // WQEs are made of these, and a CQE is one or two.
constexpr uint32_t kMaxSge = 13;
constexpr uint32_t kMaxInline = 101;
constexpr uint32_t kMaxCqe = (1 << 20) - 1;
constexpr uint64_t kArmDoorbell = 64;
constexpr uint64_t kArmWord = 32;  // In a CQ's shadow area, which begins with its head.
// On iWARP the kernel uses the first quanta of the send queue to finish connecting.
constexpr uint32_t kConnectionQuanta = 3;

enum Opcode : uint32_t {
  kWrite = 0,
  kRead = 1,
  kSend = 3,
  kSendSolicited = 5,
  kNop = 12,
  kWriteSolicited = 13
};

constexpr uint64_t bit(unsigned position, bool set = true) { return uint64_t{set} << position; }

// A WQE is up to two to this power quanta long.
unsigned wqe_shift(uint32_t sges, uint32_t inline_bytes) {
  if (sges <= 1 && inline_bytes <= 8) return 0;
  if (sges < 4 && inline_bytes <= 39) return 1;
  return sges < 8 && inline_bytes <= kMaxInline ? 2 : 3;
}

// The minor code of a flush. The provider has none for an RNR retry that is exceeded.
uint64_t flush_code(ibv_wc_status status) {
  constexpr std::array kByCode{IBV_WC_SUCCESS,        IBV_WC_WR_FLUSH_ERR,   IBV_WC_LOC_PROT_ERR,
                               IBV_WC_REM_ACCESS_ERR, IBV_WC_LOC_QP_OP_ERR,  IBV_WC_REM_OP_ERR,
                               IBV_WC_LOC_LEN_ERR,    IBV_WC_FATAL_ERR,      IBV_WC_RETRY_EXC_ERR,
                               IBV_WC_MW_BIND_ERR,    IBV_WC_REM_INV_REQ_ERR};
  if (status == IBV_WC_RNR_RETRY_EXC_ERR) status = IBV_WC_RETRY_EXC_ERR;
  return std::ranges::find(kByCode, status) - kByCode.begin();
}

using Cqe = std::array<uint64_t, 4>;

class IrdmaCq final : public Cq {
 public:
  int create(const DriverData& data) override {
    const auto request = data.request<irdma_create_cq_req>();
    ring_ = request.user_cq_buf;
    shadow_ = request.user_shadow_area;
    data.respond(irdma_create_cq_resp{number, entries});
    return 0;
  }

  // The provider empties the old ring before it looks at the new one.
  int resize(uint32_t new_entries, const DriverData& data) override {
    ring_ = data.request<irdma_resize_cq_req>().user_cq_buffer;
    entries = new_entries;
    written_ = 0;
    ++resizes_;
    return 0;
  }

  void arm_as_asked() { arm(bits(load_first<uint64_t>(shadow_ + kArmWord), 14, 14) == 0); }

  // Immediate data takes a second entry.
  void add(Cqe cqe, std::optional<__be32> immediate, bool solicited) {
    const bool head_is_of_this_ring =
        bits(load_first<uint64_t>(shadow_ + kArmWord), 13, 0) == resizes_;
    const uint64_t unread = head_is_of_this_ring
                                ? (written_ + entries - load_first<uint64_t>(shadow_)) % entries
                                : written_;
    if (overflowed_ || unread + (immediate ? 2 : 1) >= entries) {
      if (!std::exchange(overflowed_, true)) raise(IBV_EVENT_CQ_ERR);
      return;
    }
    if (immediate) write(written_ + 1, {ntohl(*immediate), 0, 0, bit(62)});
    cqe[3] |= bit(50, immediate.has_value());
    write(written_, cqe);
    written_ += immediate ? 2 : 1;
    signal(solicited);
  }

 private:
  void write(uint64_t position, const Cqe& cqe) const {
    const uint64_t place = ring_ + position % entries * kQuantum;
    store(place, std::array{cqe[0], cqe[1], cqe[2]});
    store_last(place + 24, cqe[3] | bit(63, position / entries % 2 == 0));
  }

  uint64_t ring_ = 0;
  uint64_t shadow_ = 0;
  uint64_t written_ = 0;
  uint64_t resizes_ = 0;
  bool overflowed_ = false;
};

// A work queue has no producer index. A WQE is there once its valid bit has this pass's value.
struct WorkQueue {
  uint64_t ring = 0;
  uint32_t quanta = 0;
  uint64_t taken = 0;
  bool flush_reported = false;

  [[nodiscard]] uint32_t index() const { return taken % quanta; }
  [[nodiscard]] uint64_t next() const { return ring + uint64_t{index()} * kQuantum; }
  [[nodiscard]] std::optional<uint64_t> header() const {
    const auto word = load_first<uint64_t>(next() + 24);
    return bits(word, 63, 63) != taken / quanta % 2 ? std::optional(word) : std::nullopt;
  }

  // The first SGE stands before the header, where immediate data may take its place.
  [[nodiscard]] std::vector<ibv_sge> sges(uint64_t word, bool with_first) const {
    std::vector<ibv_sge> list;
    for (uint64_t i = with_first ? 0 : 1; i <= bits(word, 41, 38); ++i) {
      const auto [address, rest] =
          load<std::array<uint64_t, 2>>(next() + (i == 0 ? 0 : 16 + 16 * i));
      list.push_back(
          {address, static_cast<uint32_t>(bits(rest, 62, 32)), static_cast<uint32_t>(rest)});
    }
    return list;
  }
};

class IrdmaQp final : public Qp {
 public:
  // The provider passes the rings' sizes in WQEs, and they lie one behind the other.
  int create(const DriverData& data) override {
    constexpr uint32_t kWriteWithImmediate = 1;
    constexpr uint32_t kRoceCapabilities = 7;
    const auto request = data.request<irdma_create_qp_req>();
    completion_context_ = request.user_compl_ctx;
    sends_.ring = request.user_wqe_bufs;
    sends_.quanta = cap.max_send_wr << wqe_shift(cap.max_send_sge + 1, cap.max_inline_data);
    sends_.taken = profile().is_iwarp ? kConnectionQuanta : 0;
    receive_shift_ = wqe_shift(cap.max_recv_sge, 0);
    receives_.ring = sends_.ring + uint64_t{sends_.quanta} * kQuantum;
    receives_.quanta = cap.max_recv_wr << receive_shift_;
    irdma_create_qp_resp response{};
    response.qp_id = number;
    response.actual_sq_size = cap.max_send_wr;
    response.actual_rq_size = cap.max_recv_wr;
    response.lsmm = profile().is_iwarp ? 1 : 0;
    response.qp_caps = profile().is_iwarp ? kWriteWithImmediate : kRoceCapabilities;
    data.respond(response);
    return 0;
  }

  std::optional<SendWqe> fetch_send() override {
    for (; const std::optional<uint64_t> header = sends_.header(); ++sends_.taken) {
      if (bits(*header, 37, 32) != kNop) return take_send(*header);
    }
    return std::nullopt;
  }

  std::optional<RecvWqe> fetch_receive() override {
    const std::optional<uint64_t> header = receives_.header();
    if (!header) return std::nullopt;
    RecvWqe wqe{receives_.sges(*header, true), receives_.index()};
    receives_.taken += 1U << receive_shift_;
    return wqe;
  }

  void complete_send(const SendWqe& wqe, ibv_wc_status status) override {
    const uint64_t word = bit(62) | uint64_t{wqe.detail} << 56 | uint64_t{wqe.position} << 32;
    if (status != IBV_WC_SUCCESS) return report_flush(sends_, *send_cq, word, status);
    if (wqe.signalled) add(*send_cq, 0, 0, word, std::nullopt, false);
  }

  void complete_receive(const RecvWqe& wqe, const Arrival& arrival, ibv_wc_status status) override {
    // The CQE has the opcode of the message's last packet.
    const uint64_t opcode = arrival.opcode == IBV_WR_SEND            ? 4
                            : arrival.opcode == IBV_WR_SEND_WITH_IMM ? 5
                                                                     : 11;
    const uint64_t word = opcode << 56 | uint64_t{wqe.position} << 32;
    if (status != IBV_WC_SUCCESS) return report_flush(receives_, *recv_cq, word, status);
    add(*recv_cq, arrival.length, type == IBV_QPT_UD ? arrival.source_qp : 0, word,
        arrival.has_immediate() ? std::optional(arrival.immediate) : std::nullopt,
        arrival.solicited);
  }

  bool asks_for_another_flush(const DriverData& data) override {
    const auto request = data.request<irdma_modify_qp_req>();
    if (request.sq_flush != 0) sends_.flush_reported = false;
    if (request.rq_flush != 0) receives_.flush_reported = false;
    return request.sq_flush != 0 || request.rq_flush != 0;
  }

  void adjust(ibv_qp_attr& answer) const override {
    constexpr uint32_t kReservedSendQuanta = 258;
    answer.min_rnr_timer = answer.timeout = 0;
    answer.cap.max_send_wr =
        (sends_.quanta - kReservedSendQuanta) / (sends_.quanta / cap.max_send_wr);
    answer.cap.max_recv_wr = (receives_.quanta - 1) >> receive_shift_;
  }

 private:
  SendWqe take_send(uint64_t header) {
    SendWqe wqe;
    wqe.position = sends_.index();
    wqe.detail = bits(header, 37, 32);
    const bool has_immediate = bits(header, 47, 47) != 0;
    if (wqe.detail == kSend || wqe.detail == kSendSolicited) {
      wqe.opcode = has_immediate ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND;
    } else if (wqe.detail == kWrite || wqe.detail == kWriteSolicited) {
      wqe.opcode = has_immediate ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE;
    } else if (wqe.detail == kRead) {
      wqe.opcode = IBV_WR_RDMA_READ;
    } else {
      die("the irdma model has no memory windows");
    }
    wqe.signalled = bits(header, 62, 62) != 0;
    wqe.solicited = wqe.detail == kSendSolicited || wqe.detail == kWriteSolicited;
    wqe.immediate = htonl(load<uint32_t>(sends_.next()));
    wqe.remote_address = load<uint64_t>(sends_.next() + 16);
    wqe.rkey = bits(header, 31, 0);
    wqe.ah = bits(header, 16, 0);
    wqe.qkey = bits(wqe.remote_address, 31, 0);
    wqe.remote_qp = bits(wqe.remote_address, 55, 32);
    if (bits(header, 57, 57) == 0) {
      wqe.sges = sends_.sges(header, !has_immediate);
      sends_.taken += 1 + bits(header, 41, 38) / 2;
      return wqe;
    }
    // Eight bytes lie in the first quantum. Each later one ends in a valid bit's byte.
    const uint64_t length = bits(header, 55, 48);
    for (uint64_t i = 0; i < length; ++i) {
      const uint64_t offset = i < 8 ? 8 + i : (1 + (i - 8) / 31) * kQuantum + (i - 8) % 31;
      wqe.inline_data.push_back(load<uint8_t>(sends_.next() + offset));
    }
    sends_.taken += 1 + (length + 22) / 31;
    return wqe;
  }

  // One CQE stands for the whole queue, and the provider repeats it for each WQE.
  void report_flush(WorkQueue& queue, Cq& cq, uint64_t word, ibv_wc_status status) const {
    if (std::exchange(queue.flush_reported, true)) return;
    add(cq, 0, 0, word | bit(55) | bit(16) | flush_code(status), std::nullopt, true);
  }

  void add(Cq& cq, uint64_t length, uint64_t source_qp, uint64_t word,
           std::optional<__be32> immediate, bool solicited) const {
    static_cast<IrdmaCq&>(cq).add(
        {length, completion_context_, uint64_t{number} << 32 | source_qp, word}, immediate,
        solicited);
  }

  uint64_t completion_context_ = 0;
  WorkQueue sends_;
  WorkQueue receives_;
  unsigned receive_shift_ = 0;
};

class Irdma final : public Adapter {
 public:
  using Adapter::Adapter;

  void open_context(const DriverData& data) const override {
    constexpr uint64_t kRtsEventAndCqResize = 3;
    irdma_alloc_ucontext_resp response{};
    response.kernel_ver = IRDMA_ABI_VER;
    response.feature_flags = kRtsEventAndCqResize;
    response.max_hw_wq_frags = response.max_hw_read_sges = kMaxSge;
    response.max_hw_inline = kMaxInline;
    response.max_hw_rq_quanta = response.max_hw_wq_quanta = 32768;
    response.min_hw_cq_size = 1;
    response.max_hw_cq_size = kMaxCqe;
    response.max_hw_sq_chunk = 8;
    response.hw_rev = 2;
    data.respond(response);
  }

  [[nodiscard]] std::unique_ptr<Cq> make_cq() const override { return std::make_unique<IrdmaCq>(); }
  [[nodiscard]] std::unique_ptr<Qp> make_qp() const override { return std::make_unique<IrdmaQp>(); }

  // Receives have no doorbell.
  void ring_doorbell(Host& host, uint64_t offset, uint64_t value) const override {
    if (offset == kArmDoorbell) {
      if (Cq* cq = host.find_cq(value)) static_cast<IrdmaCq*>(cq)->arm_as_asked();
    } else if (Qp* qp = host.find_qp(value)) {
      run(*qp);
    }
  }
};

}  // namespace

std::unique_ptr<Adapter> make_irdma(bool is_iwarp) {
  return std::make_unique<Irdma>(
      Profile{.driver_id = RDMA_DRIVER_IRDMA,
              .abi_version = IRDMA_ABI_VER,
              .vendor_id = 0x8086,
              .part_id = 0x1593,
              .is_iwarp = is_iwarp,
              .has_ud = !is_iwarp,
              .max_qp_wr = 4063,
              .max_sge = kMaxSge,
              .max_sge_rd = kMaxSge,
              .max_cqe = kMaxCqe - 1,
              .capability_flags = IBV_DEVICE_MEM_MGT_EXTENSIONS,
              .reset = Reset::fails_for_good,
              .enforces_access_flags = false,
              .raises_an_event_for_every_failure = true,
              // The driver never sets the timer. What the adapter uses instead is not published.
              .fixed_rnr_delay = std::chrono::milliseconds(2)});
}

}  // namespace model
