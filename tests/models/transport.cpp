// RC and UD between the model's queue pairs. A message that can be delivered is, within the
// doorbell.
#include "tests/models/transport.h"

#include <netinet/ip.h>

#include <numeric>

namespace model {
namespace {

using std::chrono::microseconds;
using Bytes = std::vector<uint8_t>;
// Empty if the request has to wait.
using Outcome = std::optional<ibv_wc_status>;

constexpr microseconds kFlushDelay{300};
constexpr microseconds kRetransmitInterval{500};
constexpr uint8_t kRetryForEver = 7;
constexpr size_t kGrhBytes = 40;

uint8_t* translate(const Qp& qp, const ibv_sge& sge, unsigned access) {
  const auto found = qp.host->regions.find(sge.lkey);
  if (found == qp.host->regions.end()) return nullptr;
  const Region& region = found->second;
  const uint64_t offset = sge.addr - region.iova;
  const bool allowed = region.pd == qp.pd && (region.access & access) == access &&
                       offset <= region.length && sge.length <= region.length - offset;
  return allowed ? reinterpret_cast<uint8_t*>(region.start + offset) : nullptr;
}

uint64_t length_of(const std::vector<ibv_sge>& sges) {
  return std::accumulate(sges.begin(), sges.end(), uint64_t{0},
                         [](uint64_t sum, const ibv_sge& sge) { return sum + sge.length; });
}

bool gather(const Qp& qp, const std::vector<ibv_sge>& sges, unsigned access, Bytes& data) {
  for (const ibv_sge& sge : sges) {
    if (sge.length == 0) continue;
    const uint8_t* from = translate(qp, sge, access);
    if (from == nullptr) return false;
    data.insert(data.end(), from, from + sge.length);
  }
  return true;
}

ibv_wc_status scatter(const Qp& qp, const std::vector<ibv_sge>& sges, unsigned access,
                      std::span<const uint8_t> data) {
  if (data.size() > length_of(sges)) return IBV_WC_LOC_LEN_ERR;
  for (ibv_sge sge : sges) {
    sge.length = static_cast<uint32_t>(std::min<size_t>(sge.length, data.size()));
    if (sge.length == 0) continue;
    uint8_t* to = translate(qp, sge, access);
    if (to == nullptr) return IBV_WC_LOC_PROT_ERR;
    std::copy_n(data.begin(), sge.length, to);
    data = data.subspan(sge.length);
  }
  return IBV_WC_SUCCESS;
}

// For a fault that no completion of the queue pair's reports.
void fail_with_event(Qp& qp, ibv_event_type event) {
  if (qp.state != IBV_QPS_ERR) qp.raise(event);
  fail(qp);
}

void fail_after_completion(Qp& qp, ibv_wc_status status) {
  if (!profile().raises_an_event_for_every_failure) return fail(qp);
  const bool access = status == IBV_WC_LOC_PROT_ERR || status == IBV_WC_REM_ACCESS_ERR;
  fail_with_event(qp, access ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_FATAL);
}

bool can_receive(const Qp& qp) { return qp.state == IBV_QPS_RTR || qp.state == IBV_QPS_RTS; }

Outcome retry_after(Qp& qp, Clock::duration delay) {
  start_timer(qp.timer, delay, [&qp] { run(qp); });
  return std::nullopt;
}

Outcome await_answer(Qp& qp) {
  if (!qp.unanswered_since) qp.unanswered_since = Clock::now();
  const auto timeout =
      std::chrono::nanoseconds(int64_t{4096} << qp.attr.timeout) * (qp.attr.retry_cnt + 1);
  if (qp.attr.timeout != 0 && Clock::now() - *qp.unanswered_since > timeout) {
    return IBV_WC_RETRY_EXC_ERR;
  }
  return retry_after(qp, kRetransmitInterval);
}

Outcome meet_no_receive(Qp& qp, Qp& peer) {
  if (profile().is_iwarp) {
    fail_with_event(peer, IBV_EVENT_QP_FATAL);
    return IBV_WC_SUCCESS;
  }
  if (qp.attr.rnr_retry != kRetryForEver && qp.rnr_naks++ >= qp.attr.rnr_retry) {
    return IBV_WC_RNR_RETRY_EXC_ERR;
  }
  // The timer's codes double every second step from 10 us, and 0 comes after the last.
  const unsigned code = peer.attr.min_rnr_timer != 0 ? peer.attr.min_rnr_timer : 32;
  return retry_after(qp, profile().fixed_rnr_delay.value_or(microseconds(10 << (code / 2))));
}

Arrival arrival_of(const Qp& sender, const SendWqe& wqe, size_t length) {
  return {wqe.opcode, static_cast<uint32_t>(length), wqe.immediate, sender.number, wqe.solicited};
}

// Returns the receiver's status.
ibv_wc_status receive(Qp& peer, const RecvWqe& wqe, const Arrival& arrival,
                      std::span<const uint8_t> data) {
  const ibv_wc_status status = scatter(peer, wqe.sges, IBV_ACCESS_LOCAL_WRITE, data);
  peer.complete_receive(wqe, arrival, status);
  if (status != IBV_WC_SUCCESS) fail_after_completion(peer, status);
  return status;
}

bool allows(const Qp& peer, unsigned access) {
  return !profile().enforces_access_flags || (peer.attr.qp_access_flags & access) != 0;
}

Outcome rdma_read(const Qp& qp, Qp& peer, const SendWqe& wqe) {
  const ibv_sge source{wqe.remote_address, static_cast<uint32_t>(length_of(wqe.sges)), wqe.rkey};
  Bytes data;
  if (allows(peer, IBV_ACCESS_REMOTE_READ) &&
      gather(peer, {source}, IBV_ACCESS_REMOTE_READ, data)) {
    return scatter(qp, wqe.sges, IBV_ACCESS_LOCAL_WRITE, data);
  }
  fail_with_event(peer, IBV_EVENT_QP_ACCESS_ERR);
  return IBV_WC_REM_ACCESS_ERR;
}

Outcome send_reliably(Qp& qp, const SendWqe& wqe, const Bytes& data) {
  Qp* peer = qp.peer_host != nullptr ? qp.peer_host->find_qp(qp.attr.dest_qp_num) : nullptr;
  if (peer == nullptr || !can_receive(*peer) || peer->attr.dest_qp_num != qp.number) {
    return await_answer(qp);
  }
  qp.unanswered_since.reset();
  if (wqe.opcode == IBV_WR_RDMA_READ) return rdma_read(qp, *peer, wqe);

  // On iWARP, TCP has acknowledged a message before its receiver finds fault with it.
  const auto refused = [](ibv_wc_status status) {
    return profile().is_iwarp ? IBV_WC_SUCCESS : status;
  };
  const bool writes = wqe.opcode == IBV_WR_RDMA_WRITE || wqe.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  const ibv_sge target{wqe.remote_address, static_cast<uint32_t>(data.size()), wqe.rkey};
  if (writes && (!allows(*peer, IBV_ACCESS_REMOTE_WRITE) ||
                 scatter(*peer, {target}, IBV_ACCESS_REMOTE_WRITE, data) != IBV_WC_SUCCESS)) {
    fail_with_event(*peer, IBV_EVENT_QP_ACCESS_ERR);
    return refused(IBV_WC_REM_ACCESS_ERR);
  }
  if (wqe.opcode == IBV_WR_RDMA_WRITE) return IBV_WC_SUCCESS;

  const std::optional<RecvWqe> buffer = peer->fetch_receive();
  if (!buffer) return meet_no_receive(qp, *peer);
  const ibv_wc_status status = receive(*peer, *buffer, arrival_of(qp, wqe, data.size()),
                                       std::span(data).first(writes ? 0 : data.size()));
  if (status == IBV_WC_SUCCESS) return status;
  return refused(status == IBV_WC_LOC_LEN_ERR ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR);
}

// RoCE v2 puts the packet's IPv4 header at the end of the GRH's room.
Bytes grh_for(const Host& from, const Host& to, size_t length) {
  iphdr header{};
  header.version = 4;
  header.ihl = 5;
  header.tot_len = htons(static_cast<uint16_t>(length + sizeof header));
  header.ttl = 64;
  header.protocol = IPPROTO_UDP;
  header.saddr = from.address().s_addr;
  header.daddr = to.address().s_addr;
  const auto words = load<std::array<uint16_t, 10>>(reinterpret_cast<uintptr_t>(&header));
  uint32_t sum = std::accumulate(words.begin(), words.end(), 0U);
  while (sum > 0xffff) sum = (sum & 0xffff) + (sum >> 16);
  header.check = static_cast<uint16_t>(~sum);
  Bytes grh(kGrhBytes);
  std::memcpy(&grh[kGrhBytes - sizeof header], &header, sizeof header);
  return grh;
}

Outcome send_datagram(const Qp& qp, const SendWqe& wqe, const Bytes& data) {
  if (data.size() > kMtuBytes) return IBV_WC_LOC_LEN_ERR;
  const auto route = qp.host->destinations.find(wqe.ah);
  if (route == qp.host->destinations.end()) return IBV_WC_LOC_QP_OP_ERR;
  Qp* peer = route->second != nullptr ? route->second->find_qp(wqe.remote_qp) : nullptr;
  const uint32_t qkey = wqe.qkey >> 31 != 0 ? qp.attr.qkey : wqe.qkey;
  if (peer == nullptr || peer->type != IBV_QPT_UD || !can_receive(*peer) ||
      peer->attr.qkey != qkey) {
    return IBV_WC_SUCCESS;
  }
  if (const std::optional<RecvWqe> buffer = peer->fetch_receive()) {
    Bytes packet = grh_for(*qp.host, *peer->host, data.size());
    packet.insert(packet.end(), data.begin(), data.end());
    receive(*peer, *buffer, arrival_of(qp, wqe, packet.size()), packet);
  }
  return IBV_WC_SUCCESS;
}

Outcome attempt(Qp& qp, const SendWqe& wqe) {
  Bytes data = wqe.inline_data;
  if (wqe.opcode != IBV_WR_RDMA_READ && !gather(qp, wqe.sges, 0, data)) return IBV_WC_LOC_PROT_ERR;
  return qp.type == IBV_QPT_UD ? send_datagram(qp, wqe, data) : send_reliably(qp, wqe, data);
}

}  // namespace

void run(Qp& qp) {
  while (qp.state == IBV_QPS_RTS && !qp.timer) {
    if (!qp.current) qp.current = qp.fetch_send();
    if (!qp.current) return;
    const Outcome status = attempt(qp, *qp.current);
    if (!status) return;
    qp.complete_send(*qp.current, *status);
    qp.current.reset();
    qp.rnr_naks = 0;
    qp.unanswered_since.reset();
    if (*status != IBV_WC_SUCCESS) fail_after_completion(qp, *status);
  }
}

void flush_later(Qp& qp) {
  start_timer(qp.timer, kFlushDelay, [&qp] {
    if (qp.current) qp.complete_send(*qp.current, IBV_WC_WR_FLUSH_ERR);
    qp.current.reset();
    while (const auto wqe = qp.fetch_send()) qp.complete_send(*wqe, IBV_WC_WR_FLUSH_ERR);
    while (const auto wqe = qp.fetch_receive()) qp.complete_receive(*wqe, {}, IBV_WC_WR_FLUSH_ERR);
  });
}

void fail(Qp& qp) {
  if (qp.state == IBV_QPS_ERR) return;
  qp.state = qp.attr.qp_state = IBV_QPS_ERR;
  flush_later(qp);
  if (const auto notify = std::exchange(qp.on_failure, nullptr)) notify();
}

}  // namespace model
