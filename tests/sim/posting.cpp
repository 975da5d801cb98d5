// Takes work requests from ibv_post_send, ibv_post_recv and the ibv_wr_* builders.

#include <algorithm>
#include <cstring>

#include "tests/sim/objects.h"

namespace sim {
namespace {

bool has_opcode(ibv_qp_type type, ibv_wr_opcode opcode) {
  switch (opcode) {
    case IBV_WR_SEND:
    case IBV_WR_SEND_WITH_IMM:
      return true;
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
    case IBV_WR_SEND_WITH_INV:
    case IBV_WR_LOCAL_INV:
    case IBV_WR_BIND_MW:
      return type != IBV_QPT_UD;
    case IBV_WR_RDMA_READ:
      return type == IBV_QPT_RC;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
      return type == IBV_QPT_RC && !is_iwarp();
    default:
      return false;
  }
}

bool takes_work(const Qp& qp, ibv_qp_state earliest) {
  if (qp.attr.qp_state == IBV_QPS_ERR) return network().personality.posts_to_errored_qp;
  return qp.attr.qp_state >= earliest;
}

void flush_if_failed(Qp& qp) {
  if (qp.attr.qp_state != IBV_QPS_ERR || qp.flush_timer) return;
  if (network().personality.flush_needs_state_field &&
      __atomic_load_n(&qp.qp_base.state, __ATOMIC_RELAXED) != IBV_QPS_ERR) {
    return;
  }
  flush(qp, network().personality.flush_raises_event ? Wakes::solicited : Wakes::nobody);
}

bool set_buffers(Scatter& buffers, const ibv_sge* parts, size_t count, uint32_t most) {
  if (count > most) return false;
  std::copy_n(parts, count, buffers.parts.begin());
  buffers.count = count;
  return true;
}

bool append_inline(const Qp& qp, Send& send, const void* data, size_t length) {
  if (send.length + length > qp.attr.cap.max_inline_data) return false;
  if (length != 0) std::memcpy(&send.inline_data[send.length], data, length);
  send.length += length;
  send.wr.send_flags |= IBV_SEND_INLINE;
  return true;
}

bool set_payload(const Qp& qp, Send& send, const ibv_sge* parts, size_t count) {
  if (!set_buffers(send.buffers, parts, count, qp.attr.cap.max_send_sge)) return false;
  send.length = 0;
  for (size_t i = 0; i < count; ++i) {
    if ((send.wr.send_flags & IBV_SEND_INLINE) == 0) {
      send.length += parts[i].length;
    } else if (!append_inline(qp, send, reinterpret_cast<void*>(parts[i].addr), parts[i].length)) {
      return false;
    }
  }
  return true;
}

int check(const Qp& qp, Send& send) {
  const ibv_qp_type type = qp.qp_base.qp_type;
  if (!takes_work(qp, IBV_QPS_RTS) || !has_opcode(type, send.wr.opcode)) return EINVAL;
  if (send.wr.opcode == IBV_WR_RDMA_READ &&
      send.buffers.count > network().personality.max_read_sge) {
    return EINVAL;
  }
  if (send.wr.opcode == IBV_WR_BIND_MW) send.window_key = send.wr.bind_mw.mw->rkey;
  if (type != IBV_QPT_UD) return 0;
  if (send.wr.wr.ud.ah == nullptr) return EINVAL;
  send.datagram_path = own<Ah>(send.wr.wr.ud.ah).path;
  return 0;
}

int add_send(Qp& qp, const ibv_send_wr& wr) {
  if (qp.send_slots_used == qp.attr.cap.max_send_wr) return ENOMEM;
  Send& send = qp.sends.push();
  send.wr = wr;
  if (!network().personality.honours_inline) send.wr.send_flags &= ~IBV_SEND_INLINE;
  const int error = set_payload(qp, send, wr.sg_list, wr.num_sge) ? check(qp, send) : EINVAL;
  if (error != 0) {
    qp.sends.truncate(qp.sends.size() - 1);
  } else {
    ++qp.send_slots_used;
  }
  return error;
}

int add_receive(Qp& qp, const ibv_recv_wr& wr) {
  if (!takes_work(qp, IBV_QPS_INIT)) return EINVAL;
  if (qp.receives.size() == qp.attr.cap.max_recv_wr) return ENOMEM;
  Receive receive{wr.wr_id, {}};
  if (!set_buffers(receive.buffers, wr.sg_list, wr.num_sge, qp.attr.cap.max_recv_sge)) {
    return EINVAL;
  }
  qp.receives.push() = receive;
  return 0;
}

template <class Request>
int add_all(Qp& qp, Request* wr, Request** bad_wr, int (*add)(Qp&, const Request&),
            const char* call) {
  int error = fails(call) ? errno : 0;
  while (error == 0 && wr != nullptr) {
    error = add(qp, *wr);
    if (error == 0) wr = wr->next;
  }
  if (error != 0) *bad_wr = wr;
  flush_if_failed(qp);
  return error;
}

int post_send(ibv_qp* public_qp, ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  const Lock lock(public_qp->context);
  Qp& qp = own<Qp>(public_qp);
  wake(qp);
  return add_all(qp, wr, bad_wr, add_send, "post_send");
}

int post_recv(ibv_qp* public_qp, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  const Lock lock(public_qp->context);
  Qp& qp = own<Qp>(public_qp);
  if (std::exchange(qp.peer_waits_for_receive, false)) wake_peer(qp);
  return add_all(qp, wr, bad_wr, add_receive, "post_recv");
}

Qp& qp_of(ibv_qp_ex* qp) { return *static_cast<Qp*>(qp); }

ibv_send_wr& begin(ibv_qp_ex* qp, ibv_wr_opcode opcode, uint32_t immediate = 0) {
  ibv_send_wr& wr = qp_of(qp).batch.emplace_back().wr;
  wr.wr_id = qp->wr_id;
  wr.send_flags = qp->wr_flags & ~IBV_SEND_INLINE;
  wr.opcode = opcode;
  wr.imm_data = immediate;
  return wr;
}

void require(ibv_qp_ex* qp, bool valid) {
  if (!valid) qp_of(qp).batch_error = EINVAL;
}

void set_sge_list(ibv_qp_ex* qp, size_t count, const ibv_sge* parts) {
  require(qp, set_payload(qp_of(qp), qp_of(qp).batch.back(), parts, count));
}

void set_inline_data(ibv_qp_ex* qp, void* data, size_t length) {
  require(qp, append_inline(qp_of(qp), qp_of(qp).batch.back(), data, length));
}

int post_batch(Qp& qp) {
  const Lock lock(qp.qp_base.context);
  if (fails("wr_complete")) return errno;
  if (qp.batch_error != 0) return qp.batch_error;
  if (qp.send_slots_used + qp.batch.size() > qp.attr.cap.max_send_wr) return ENOMEM;
  for (Send& send : qp.batch) {
    if (const int error = check(qp, send)) return error;
  }
  for (const Send& send : qp.batch) qp.sends.push() = send;
  qp.send_slots_used += qp.batch.size();
  flush_if_failed(qp);
  wake(qp);
  return 0;
}

void end_batch(ibv_qp_ex* qp) {
  qp_of(qp).batch.clear();
  qp_of(qp).batch_error = 0;
  pthread_mutex_unlock(&qp_of(qp).building);
}

}  // namespace

void add_builders(Qp& qp) {
  using Self = ibv_qp_ex*;
  qp.wr_start = [](Self self) { pthread_mutex_lock(&qp_of(self).building); };
  qp.wr_abort = end_batch;
  qp.wr_complete = [](Self self) {
    const int error = post_batch(qp_of(self));
    end_batch(self);
    return error;
  };
  qp.wr_send = [](Self self) { begin(self, IBV_WR_SEND); };
  qp.wr_send_imm = [](Self self, __be32 data) { begin(self, IBV_WR_SEND_WITH_IMM, data); };
  qp.wr_send_inv = [](Self self, uint32_t key) { begin(self, IBV_WR_SEND_WITH_INV, key); };
  qp.wr_local_inv = [](Self self, uint32_t key) { begin(self, IBV_WR_LOCAL_INV, key); };
  qp.wr_bind_mw = [](Self self, ibv_mw* window, uint32_t key, const ibv_mw_bind_info* target) {
    begin(self, IBV_WR_BIND_MW).bind_mw = {window, key, *target};
  };
  qp.wr_rdma_read = [](Self self, uint32_t key, uint64_t iova) {
    begin(self, IBV_WR_RDMA_READ).wr.rdma = {iova, key};
  };
  qp.wr_rdma_write = [](Self self, uint32_t key, uint64_t iova) {
    begin(self, IBV_WR_RDMA_WRITE).wr.rdma = {iova, key};
  };
  qp.wr_rdma_write_imm = [](Self self, uint32_t key, uint64_t iova, __be32 data) {
    begin(self, IBV_WR_RDMA_WRITE_WITH_IMM, data).wr.rdma = {iova, key};
  };
  qp.wr_atomic_cmp_swp = [](Self self, uint32_t key, uint64_t iova, uint64_t old, uint64_t value) {
    begin(self, IBV_WR_ATOMIC_CMP_AND_SWP).wr.atomic = {iova, old, value, key};
  };
  qp.wr_atomic_fetch_add = [](Self self, uint32_t key, uint64_t iova, uint64_t amount) {
    begin(self, IBV_WR_ATOMIC_FETCH_AND_ADD).wr.atomic = {iova, amount, 0, key};
  };
  qp.wr_set_ud_addr = [](Self self, ibv_ah* ah, uint32_t number, uint32_t qkey) {
    qp_of(self).batch.back().wr.wr.ud = {ah, number, qkey};
  };
  qp.wr_set_sge_list = set_sge_list;
  qp.wr_set_sge = [](Self self, uint32_t key, uint64_t iova, uint32_t length) {
    const ibv_sge part{iova, length, key};
    set_sge_list(self, 1, &part);
  };
  qp.wr_set_inline_data = set_inline_data;
  qp.wr_set_inline_data_list = [](Self self, size_t count, const ibv_data_buf* parts) {
    for (size_t i = 0; i < count; ++i) set_inline_data(self, parts[i].addr, parts[i].length);
  };
}

void add_posting_ops(Ops& ops) {
  ops.set(ops.slots.context.ops.post_send, post_send);
  ops.set(ops.slots.context.ops.post_recv, post_recv);
}

}  // namespace sim
