// Carries out one work request: checks keys, moves the bytes and completes the receive.

#include <arpa/inet.h>
#include <netinet/ip.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "tests/sim/objects.h"

namespace sim {
namespace {

// A scatter list in the process's own addresses.
class Memory {
 public:
  void add(uint8_t* start, size_t length) {
    if (length != 0) parts_.at(count_++) = {start, length};
    size_ += length;
  }

  // Adds the first `most` bytes of `buffers`. False if a key does not allow it.
  bool add(ibv_pd* pd, const Scatter& buffers, unsigned access, uint64_t most = UINT64_MAX) {
    for (ibv_sge part : std::span(buffers.parts.data(), buffers.count)) {
      part.length = std::min<uint64_t>(part.length, most);
      most -= part.length;
      if (part.length == 0) continue;
      uint8_t* start = translate(pd, part, access);
      if (start == nullptr) return false;
      add(start, part.length);
    }
    return true;
  }

  [[nodiscard]] uint64_t size() const { return size_; }

  void copy_to(Memory& to) const {
    size_t next = 0;
    for (std::span<uint8_t> from : std::span(parts_.data(), count_)) {
      while (!from.empty()) {
        std::span<uint8_t>& target = to.parts_.at(next);
        const size_t length = std::min(from.size(), target.size());
        std::memmove(target.data(), from.data(), length);
        from = from.subspan(length);
        target = target.subspan(length);
        if (target.empty()) ++next;
      }
    }
  }

 private:
  std::array<std::span<uint8_t>, max_sge + 1> parts_;
  size_t count_ = 0;
  uint64_t size_ = 0;
};

bool is_atomic(ibv_wr_opcode opcode) {
  return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

bool add_payload(Memory& memory, Qp& sender, Send& send) {
  const bool written = send.wr.opcode == IBV_WR_RDMA_READ || is_atomic(send.wr.opcode);
  if (send.copy != nullptr) {
    memory.add(const_cast<uint8_t*>(send.copy), send.length);
    return true;
  }
  if ((send.wr.send_flags & IBV_SEND_INLINE) != 0 && !written) {
    memory.add(send.inline_data.data(), send.length);
    return true;
  }
  return memory.add(sender.qp_base.pd, send.buffers, written ? IBV_ACCESS_LOCAL_WRITE : 0);
}

ibv_grh route_header(const Qp& sender, const ibv_ah_attr& path, uint64_t length) {
  ibv_grh grh{};
  const ibv_gid source = gid_of(*sender.host, path.grh.sgid_index);
  const bool roce_v2 = network().personality.link == Link::roce_v2;
  if (roce_v2 && source.raw[0] == 0) {
    iphdr ip{};
    ip.version = 4;
    ip.ihl = 5;
    ip.tot_len = htons(length);
    ip.ttl = path.grh.hop_limit;
    ip.protocol = IPPROTO_UDP;
    std::memcpy(&ip.saddr, &source.raw[12], sizeof ip.saddr);
    std::memcpy(&ip.daddr, &path.grh.dgid.raw[12], sizeof ip.daddr);
    std::memcpy(reinterpret_cast<uint8_t*>(&grh) + sizeof grh - sizeof ip, &ip, sizeof ip);
    return grh;
  }
  constexpr uint8_t ib_next_header = 0x1b;
  return {htonl(6U << 28),    htons(length), roce_v2 ? uint8_t{IPPROTO_UDP} : ib_next_header,
          path.grh.hop_limit, source,        path.grh.dgid};
}

void complete_receive(Qp& receiver, ibv_wc wc, bool solicited) {
  wc.wr_id = receives_of(receiver).front().wr_id;
  wc.qp_num = receiver.qp_base.qp_num;
  receives_of(receiver).pop();
  recv_cq(receiver).add({wc, &receiver, 0}, solicited ? Wakes::solicited : Wakes::any);
}

void report_receive(Qp& sender, const Send& send, Qp& receiver, uint64_t length) {
  const ibv_wr_opcode opcode = send.wr.opcode;
  ibv_wc wc{};
  wc.opcode = opcode == IBV_WR_RDMA_WRITE_WITH_IMM ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV;
  wc.byte_len = length;
  if (opcode != IBV_WR_SEND) {
    wc.imm_data = send.wr.imm_data;
    wc.wc_flags = opcode == IBV_WR_SEND_WITH_INV ? IBV_WC_WITH_INV : IBV_WC_WITH_IMM;
  }
  if (sender.qp_base.qp_type == IBV_QPT_UD) {
    wc.src_qp = sender.qp_base.qp_num;
    if (send.datagram_path.is_global != 0) wc.wc_flags |= IBV_WC_GRH;
    if (network().personality.link == Link::infiniband) wc.slid = sender.host->index + 1;
  }
  complete_receive(receiver, wc, (send.wr.send_flags & IBV_SEND_SOLICITED) != 0);
}

ibv_wc_status fail_receive(Qp& receiver, ibv_wc_status status) {
  ibv_wc wc{};
  wc.status = status;
  complete_receive(receiver, wc, true);
  fail(receiver);
  return status == IBV_WC_LOC_LEN_ERR ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR;
}

ibv_wc_status deny(Qp& receiver, ibv_wc_status status) {
  if (receiver.qp_base.qp_type != IBV_QPT_RC) return status;
  raise(receiver, status == IBV_WC_REM_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR);
  fail(receiver);
  return status;
}

ibv_wc_status receive_message(Qp& sender, Send& send, Qp& receiver) {
  Memory message;
  ibv_grh grh{};
  if (sender.qp_base.qp_type == IBV_QPT_UD) {
    const uint32_t named = send.wr.wr.ud.remote_qkey;
    const uint32_t qkey = (named >> 31) != 0 ? sender.attr.qkey : named;
    if (qkey != receiver.attr.qkey) return IBV_WC_REM_INV_REQ_ERR;
    grh = route_header(sender, send.datagram_path, send.length);
    message.add(reinterpret_cast<uint8_t*>(&grh), sizeof grh);
  }
  if (receives_of(receiver).empty()) return IBV_WC_RNR_RETRY_EXC_ERR;
  add_payload(message, sender, send);
  Memory target;
  ibv_pd* pd = receiver.qp_base.pd;
  if (!target.add(pd, receives_of(receiver).front().buffers, IBV_ACCESS_LOCAL_WRITE,
                  message.size())) {
    return fail_receive(receiver, IBV_WC_LOC_PROT_ERR);
  }
  if (target.size() < message.size()) return fail_receive(receiver, IBV_WC_LOC_LEN_ERR);
  if (send.wr.opcode == IBV_WR_SEND_WITH_INV && !invalidate(pd, send.wr.invalidate_rkey)) {
    return deny(receiver, IBV_WC_REM_ACCESS_ERR);
  }
  message.copy_to(target);
  report_receive(sender, send, receiver, message.size());
  return IBV_WC_SUCCESS;
}

// Soft-iWARP ignores a queue pair's access flags, and so does this device on iWARP.
uint8_t* open_remote(Qp& receiver, const ibv_sge& range, unsigned access) {
  if (!is_iwarp() && network().personality.honours_access_flags &&
      (receiver.attr.qp_access_flags & access) == 0)
    return nullptr;
  return translate(receiver.qp_base.pd, range, access);
}

ibv_wc_status read_or_write(Qp& sender, Send& send, Qp& receiver) {
  const bool reads = send.wr.opcode == IBV_WR_RDMA_READ;
  const bool notifies = send.wr.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  if (notifies && receives_of(receiver).empty()) return IBV_WC_RNR_RETRY_EXC_ERR;
  if (send.length != 0) {
    const ibv_sge range{send.wr.wr.rdma.remote_addr, static_cast<uint32_t>(send.length),
                        send.wr.wr.rdma.rkey};
    uint8_t* start =
        open_remote(receiver, range, reads ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE);
    if (start == nullptr) return deny(receiver, IBV_WC_REM_ACCESS_ERR);
    Memory local;
    Memory remote;
    add_payload(local, sender, send);
    remote.add(start, send.length);
    (reads ? remote : local).copy_to(reads ? local : remote);
  }
  if (notifies) report_receive(sender, send, receiver, send.length);
  return IBV_WC_SUCCESS;
}

ibv_wc_status update_atomically(Qp& sender, Send& send, Qp& receiver) {
  const auto& request = send.wr.wr.atomic;
  uint64_t old = 0;
  if (request.remote_addr % sizeof old != 0) return deny(receiver, IBV_WC_REM_INV_REQ_ERR);
  uint8_t* word = open_remote(receiver, {request.remote_addr, sizeof old, request.rkey},
                              IBV_ACCESS_REMOTE_ATOMIC);
  if (word == nullptr) return deny(receiver, IBV_WC_REM_ACCESS_ERR);
  std::memcpy(&old, word, sizeof old);
  uint64_t value = old + request.compare_add;
  if (send.wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
    value = old == request.compare_add ? request.swap : old;
  }
  std::memcpy(word, &value, sizeof value);
  Memory result;
  Memory local;
  result.add(reinterpret_cast<uint8_t*>(&old), sizeof old);
  add_payload(local, sender, send);
  result.copy_to(local);
  return IBV_WC_SUCCESS;
}

}  // namespace

ibv_wc_status execute_locally(Qp& sender, Send& send) {
  const ibv_send_wr& wr = send.wr;
  ibv_pd* pd = sender.qp_base.pd;
  if (wr.opcode == IBV_WR_BIND_MW) {
    const bool bound = bind_window(pd, send.window_key, wr.bind_mw.rkey, wr.bind_mw.bind_info);
    return bound ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR;
  }
  if (wr.opcode == IBV_WR_LOCAL_INV) {
    return invalidate(pd, wr.invalidate_rkey) ? IBV_WC_SUCCESS : IBV_WC_LOC_QP_OP_ERR;
  }
  if (send.length > (sender.qp_base.qp_type == IBV_QPT_UD ? mtu_bytes : max_message) ||
      (is_atomic(wr.opcode) && send.length != sizeof(uint64_t))) {
    return IBV_WC_LOC_LEN_ERR;
  }
  Memory payload;
  return add_payload(payload, sender, send) ? IBV_WC_SUCCESS : IBV_WC_LOC_PROT_ERR;
}

std::vector<uint8_t> payload_of(Qp& sender, Send& send) {
  std::vector<uint8_t> bytes(send.length);
  Memory from;
  Memory to;
  add_payload(from, sender, send);
  to.add(bytes.data(), bytes.size());
  from.copy_to(to);
  return bytes;
}

ibv_wc_status execute(Qp& sender, Send& send, Qp& receiver) {
  const ibv_wr_opcode opcode = send.wr.opcode;
  const bool needs_responder_resources = opcode == IBV_WR_RDMA_READ || is_atomic(opcode);
  if (needs_responder_resources && receiver.attr.max_dest_rd_atomic == 0) {
    return deny(receiver, IBV_WC_REM_INV_REQ_ERR);
  }
  if (is_atomic(opcode)) return update_atomically(sender, send, receiver);
  if (opcode == IBV_WR_RDMA_READ || opcode == IBV_WR_RDMA_WRITE ||
      opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
    return read_or_write(sender, send, receiver);
  }
  return receive_message(sender, send, receiver);
}

}  // namespace sim
