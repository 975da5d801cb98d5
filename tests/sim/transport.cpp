// Runs send queues: delays, retries, acknowledgements, completions and flushes. With no fault set
// and a receive posted, a message is delivered and completed before the posting verb returns.

#include <cstring>

#include "tests/sim/objects.h"

namespace sim {
namespace {

using std::chrono::microseconds;
using std::chrono::nanoseconds;
using Wait = Qp::Wait;

constexpr uint8_t retry_forever = 7;
constexpr uint32_t psn_mask = 0xffffff;

Qp* find_qp(Host* host, uint32_t number) {
  if (host == nullptr) return nullptr;
  const auto found = host->qps.find(number);
  return found != host->qps.end() ? found->second : nullptr;
}

ibv_wc_opcode completion_opcode(ibv_wr_opcode opcode) {
  switch (opcode) {
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
      return IBV_WC_RDMA_WRITE;
    case IBV_WR_RDMA_READ:
      return IBV_WC_RDMA_READ;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
      return IBV_WC_COMP_SWAP;
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
      return IBV_WC_FETCH_ADD;
    case IBV_WR_LOCAL_INV:
      return IBV_WC_LOCAL_INV;
    case IBV_WR_BIND_MW:
      return IBV_WC_BIND_MW;
    default:
      return IBV_WC_SEND;
  }
}

void complete_send(Qp& qp, ibv_wc_status status, Wakes wakes) {
  const Send& send = qp.sends.front();
  ++qp.unsignalled;
  if (status != IBV_WC_SUCCESS || qp.signal_all || (send.wr.send_flags & IBV_SEND_SIGNALED) != 0) {
    Completion completion{{}, &qp, std::exchange(qp.unsignalled, 0)};
    completion.wc.wr_id = send.wr.wr_id;
    completion.wc.status = status;
    completion.wc.qp_num = qp.qp_base.qp_num;
    if (status == IBV_WC_SUCCESS) {
      completion.wc.opcode = completion_opcode(send.wr.opcode);
      completion.wc.byte_len = send.length;
    }
    send_cq(qp).add(completion, wakes);
  }
  qp.sends.pop();
}

// Completes the sends that were executed. The first that failed takes the queue pair with it.
void acknowledge(Qp& qp) {
  while (qp.executed != 0) {
    --qp.executed;
    const ibv_wc_status status = qp.sends.front().status;
    complete_send(qp, status, status == IBV_WC_SUCCESS ? Wakes::any : Wakes::solicited);
    if (status != IBV_WC_SUCCESS) fail(qp);
  }
}

void stop_waiting(Qp& qp) {
  cancel(qp.timer);
  qp.waits_for = Wait::nothing;
}

// Gives up with `status` if the reason for waiting lasts for `patience`.
void wait(Qp& qp, Wait reason, std::optional<Clock::duration> patience, ibv_wc_status status) {
  if (qp.waits_for == reason) return;
  stop_waiting(qp);
  qp.waits_for = reason;
  if (!patience) return;
  qp.timer = after(*patience, [&qp, status] {
    qp.timer.reset();
    complete_send(qp, status, Wakes::solicited);
    fail(qp);
  });
}

void wait_for_peer(Qp& qp) {
  std::optional<Clock::duration> patience;
  if (qp.attr.timeout != 0) {
    patience = nanoseconds(int64_t{4096} << qp.attr.timeout) * (qp.attr.retry_cnt + 1);
  }
  wait(qp, Wait::peer, patience, IBV_WC_RETRY_EXC_ERR);
}

// The specification's RNR timer codes: 10, 20, 30, 40, 60, 80, 120 ... microseconds; 0 is last.
microseconds rnr_interval(unsigned code) {
  if (code == 0) code = 32;
  return microseconds(code == 1 ? 10 : (code % 2 == 0 ? 20 : 30) << (code / 2 - 1));
}

void wait_for_receive(Qp& qp, Qp& peer) {
  std::optional<Clock::duration> patience;
  if (qp.attr.rnr_retry != retry_forever) {
    patience = rnr_interval(peer.attr.min_rnr_timer) * qp.attr.rnr_retry;
  }
  peer.peer_waits_for_receive = true;
  wait(qp, Wait::receive, patience, IBV_WC_RNR_RETRY_EXC_ERR);
}

// On a reliable connection a loss shows as a delay.
bool hold_back(Qp& qp) {
  const Faults& faults = network().faults;
  if (std::exchange(qp.held_back, false)) return false;
  if (!chance(faults.delayed) && !(qp.qp_base.qp_type == IBV_QPT_RC && chance(faults.loss))) {
    return false;
  }
  stop_waiting(qp);
  qp.held_back = true;
  qp.waits_for = Wait::delay;
  qp.timer = after(random_delay(), [&qp] {
    qp.timer.reset();
    qp.waits_for = Wait::nothing;
    wake(qp);
  });
  return true;
}

void deliver_unreliably(Qp& qp, Send& send, Qp* peer) {
  if (peer == nullptr || peer->qp_base.qp_type != qp.qp_base.qp_type || !can_receive(*peer) ||
      !reachable(*qp.host, *peer->host) || chance(network().faults.loss)) {
    return;
  }
  execute(qp, send, *peer);
}

void send_datagram(Qp& qp, Send& send) {
  ++network().totals.ud_messages;
  const ibv_gid& to = send.datagram_path.grh.dgid;
  for (const auto& [group, member] : network().multicast) {
    if (std::memcmp(&group, &to, sizeof to) == 0) deliver_unreliably(qp, send, member);
  }
  deliver_unreliably(qp, send,
                     find_qp(find_host(*qp.host, send.datagram_path), send.wr.wr.ud.remote_qpn));
}

// Counts a step. Returns whether its packet is lost or held, so that the queue pair must wait.
bool is_cut_off(Qp& qp) {
  if (qp.peer_host == nullptr || qp.peer_host == qp.host) return false;
  count_step();
  return network().faults.keeps_packets && !reachable(*qp.host, *qp.peer_host);
}

// Returns false if the send has to wait.
bool send_reliably(Qp& qp, Send& send) {
  const bool is_held = is_cut_off(qp);
  Qp* peer = connected_peer(qp);
  if (is_held) {
    if (peer != nullptr && qp.waits_for != Wait::peer) keep_in_flight(qp, send, *peer);
    wait_for_peer(qp);
    return false;
  }
  if (peer == nullptr || (peer == &qp && !network().personality.loops_back) ||
      !can_receive(*peer) || !reachable(*qp.host, *peer->host) ||
      ((qp.attr.sq_psn ^ peer->attr.rq_psn) & psn_mask) != 0) {
    acknowledge(qp);
    if (!qp.sends.empty()) wait_for_peer(qp);
    return false;
  }
  send.status = execute(qp, send, *peer);
  if (send.status == IBV_WC_RNR_RETRY_EXC_ERR) {
    ++network().totals.rnr_waits;
    if (is_iwarp()) {
      acknowledge(qp);
      raise(*peer, IBV_EVENT_QP_FATAL);
      fail(*peer);
      return false;
    }
    if (qp.attr.rnr_retry == 0) return true;
    acknowledge(qp);
    wait_for_receive(qp, *peer);
    return false;
  }
  ++qp.attr.sq_psn;
  ++peer->attr.rq_psn;
  ++network().totals.rc_messages;
  if (std::exchange(peer->awaits_first_message, false)) wake(*peer);
  return true;
}

void run(Qp& qp) {
  if (qp.attr.qp_state != IBV_QPS_RTS || qp.waits_for == Wait::delay || qp.awaits_first_message ||
      qp.host->is_removed) {
    return;
  }
  const ibv_qp_type type = qp.qp_base.qp_type;
  while (qp.executed < qp.sends.size()) {
    if (hold_back(qp)) return;
    Send& send = qp.sends[qp.executed];
    send.status = execute_locally(qp, send);
    const bool local = send.wr.opcode == IBV_WR_BIND_MW || send.wr.opcode == IBV_WR_LOCAL_INV;
    if (send.status == IBV_WC_SUCCESS && !local) {
      if (type == IBV_QPT_UD) send_datagram(qp, send);
      if (type == IBV_QPT_UC) deliver_unreliably(qp, send, connected_peer(qp));
      if (type == IBV_QPT_RC && !send_reliably(qp, send)) return;
    }
    // The receiver's failure may have flushed this queue pair too.
    if (qp.attr.qp_state != IBV_QPS_RTS) return;
    stop_waiting(qp);
    ++qp.executed;
    if (send.status != IBV_WC_SUCCESS) {
      acknowledge(qp);
      return;
    }
  }
  if (qp.executed == 0 || hold_back(qp)) return;
  if (type == IBV_QPT_RC && is_cut_off(qp)) return wait_for_peer(qp);
  stop_waiting(qp);
  acknowledge(qp);
}

}  // namespace

Qp* connected_peer(const Qp& qp) {
  Qp* peer = find_qp(qp.peer_host, qp.attr.dest_qp_num);
  const bool mutual =
      peer != nullptr && peer->peer_host == qp.host && peer->attr.dest_qp_num == qp.qp_base.qp_num;
  return mutual ? peer : nullptr;
}

void wake(Qp& qp) {
  if (!std::exchange(qp.runnable, true)) network().runnable.push_back(&qp);
}

void wake_peer(const Qp& qp) {
  if (Qp* peer = connected_peer(qp)) wake(*peer);
}

void run_queue_pairs() {
  std::vector<Qp*>& runnable = network().runnable;
  while (!runnable.empty()) {
    Qp& qp = *runnable.back();
    runnable.pop_back();
    qp.runnable = false;
    run(qp);
  }
}

void flush(Qp& qp, Wakes wakes) {
  qp.executed = 0;
  while (!qp.sends.empty()) complete_send(qp, IBV_WC_WR_FLUSH_ERR, wakes);
  for (; !qp.receives.empty(); qp.receives.pop()) {
    // As on hardware, the opcode of a failed completion says nothing.
    Completion completion{{}, &qp, 0};
    completion.wc.wr_id = qp.receives.front().wr_id;
    completion.wc.status = IBV_WC_WR_FLUSH_ERR;
    completion.wc.qp_num = qp.qp_base.qp_num;
    recv_cq(qp).add(completion, wakes);
  }
}

void fail(Qp& qp) {
  qp.attr.qp_state = IBV_QPS_ERR;
  stop_waiting(qp);
  const microseconds delay = network().personality.flush_delay;
  if (delay == microseconds::zero()) {
    flush(qp, Wakes::solicited);
  } else if (!qp.flush_timer) {
    qp.executed = 0;
    qp.flush_timer = after(delay, [&qp] {
      qp.flush_timer.reset();
      flush(qp, Wakes::solicited);
    });
  }
  wake_peer(qp);
  break_iwarp_connection(qp);
}

}  // namespace sim
