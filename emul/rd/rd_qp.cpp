#include "emul/rd/rd_qp.h"

#include "common/log.h"
#include "emul/qp/qp_states.h"

namespace verbshim {
namespace {

constexpr uint32_t kOwnQkey = 1U << 31;  // In a send: use the queue pair's.
constexpr uint32_t kNumberBits = 0xffffff;
constexpr uint32_t kPlainSends = 128;
// Under `require` only strangers send plain UD, so it gets little memory until a group is joined.
constexpr uint32_t kPlainDepthForStrangers = 64;
constexpr int kTriesForAnOwnPort = 16;
constexpr int kMaxNumbersTried = 2 * kTriesForAnOwnPort;

// Writes the receive capacities that the program gets back to `attr`.
std::unique_ptr<ReceiveQueue> make_own_queue(DeviceContext& ctx, bool has_srq,
                                             ibv_qp_init_attr_ex& attr) {
  const ibv_device_attr& limits = ctx.device.limits();
  ibv_qp_cap& cap = attr.cap;
  if (has_srq) {
    cap.max_recv_wr = cap.max_recv_sge = 0;
    return nullptr;
  }
  if (cap.max_recv_wr > static_cast<uint32_t>(limits.max_qp_wr) ||
      cap.max_recv_sge > std::min<uint32_t>(limits.max_sge, kMaxReceiveSge)) {
    fail(EINVAL);
  }
  cap.max_recv_sge = std::max(cap.max_recv_sge, 1U);
  return std::make_unique<ReceiveQueue>(ctx, attr.pd, cap.max_recv_wr, cap.max_recv_sge, nullptr);
}

// A program that asks for RDMA on a UD queue pair knows what it has; any other has opened nothing.
uint8_t implied_access(const ibv_qp_init_attr_ex& attr) {
  constexpr uint64_t kSends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
  const bool extended = (attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0;
  return extended && (attr.send_ops_flags & ~kSends) != 0 ? kRemoteAccess : 0;
}

}  // namespace

RdQp::RdQp(const std::shared_ptr<Pool>& pool, const Addresses& addresses, SharedQueue* srq,
           CompletionQueue& send_cq, CompletionQueue& recv_cq, ibv_qp_init_attr_ex& attr)
    : RdQp(make_own_queue(pool->ctx(), srq != nullptr, attr), pool, addresses, srq, send_cq,
           recv_cq, attr) {
  // The object is whole by now, so the destructor runs if this throws.
  pool_->open();
  if (own_queue_) own_queue_->receiver().share_channel_of(*pool_);
  take_number(attr, recv_cq);
  log(LogLevel::info, "%s: reliable datagrams on queue pair %u", ctx_.device.name(),
      proxy_.qp.qp_num);
}

RdQp::RdQp(std::unique_ptr<ReceiveQueue> own_queue, const std::shared_ptr<Pool>& pool,
           const Addresses& addresses, SharedQueue* srq, CompletionQueue& send_cq,
           CompletionQueue& recv_cq, ibv_qp_init_attr_ex& attr)
    : PooledSendQp(pool, wire::Service::rd, send_cq, attr),
      RxEndpoint(wire::Service::rd, srq != nullptr ? srq->queue().pd() : attr.pd,
                 srq != nullptr ? srq->queue() : *own_queue, recv_cq),
      addresses_(addresses),
      own_queue_(std::move(own_queue)),
      receives_(*pool_, recv_cq, true),
      implied_access_(implied_access(attr)) {
  replies = this;
  orders_per_peer = ctx_.options.rd_completions == RdCompletions::per_peer;
  max_sge = RxEndpoint::queue.query().max_sge;
  ud.for_unicast = ctx_.options.rd == RdMode::prefer;
  RxEndpoint::incarnation = TxEndpoint::incarnation;
}

// Numbers are tried until one selects a port that the pool holds or may take. Most devices count
// on, and one that hands a number straight out again is kept from that by holding it.
void RdQp::take_number(ibv_qp_init_attr_ex& attr, CompletionQueue& recv_cq) {
  std::vector<std::unique_ptr<StagedQp>> unlucky;
  std::vector<Owned<ibv_qp>> unlucky_placeholders;
  bool holds_numbers = false;
  for (int tries = 0; tries < kMaxNumbersTried; ++tries) {
    if (!holds_numbers) {
      plain_.reset();
      placeholder_.reset();
    }
    const uint32_t previous = proxy_.qp.qp_num;
    ibv_qp_init_attr_ex real = attr;
    real.comp_mask &= ~IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    real.send_cq = pool_->datagram_cq();
    real.cap = {kPlainSends, 1, cap_.max_send_sge, 1, 0};
    if (ctx_.device.is_iwarp()) {
      real.cap.max_send_wr = 1;
      unlucky_placeholders.push_back(std::move(placeholder_));
      placeholder_ = ctx_.device.create_hidden_qp(attr.pd, real.send_cq, real.send_cq, real.cap);
    } else {
      unlucky.push_back(std::move(plain_));
      plain_ = std::make_unique<StagedQp>(RxEndpoint::queue, recv_cq, real, proxy_.qp, false);
      if (!ud.for_unicast) plain_->limit_depth(kPlainDepthForStrangers);
    }
    ud.qp = this->real();
    ud.room = kPlainSends;
    TxEndpoint::number = RxEndpoint::number = proxy_.qp.qp_num =
        (plain_ ? ud.qp : placeholder_.get())->qp_num;
    holds_numbers = holds_numbers || proxy_.qp.qp_num == previous;
    if (!pool_->listen(*this, tries >= kTriesForAnOwnPort)) continue;
    const Guard guard(pool_->lock());
    return pool_->linger().senders.push_back(*this);
  }
  pool_->fail_for_lack_of_ports();
}

// The device refuses to destroy a queue pair that is attached to a multicast group.
void RdQp::close() {
  pool_->linger().wait_for(this);
  const Guard guard(pool_->lock());
  pool_->progress();
  ud.paused = true;
  try {
    const Unlocked unlocked(pool_->lock());
    if (plain_) plain_->close();
  } catch (const std::exception&) {
    ud.paused = false;
    pool_->transport().ud.unblock(*this);
    pool_->transport().transmit();
    throw;
  }
}

RdQp::~RdQp() {
  pool_->remove(*this);
  std::unique_lock guard(pool_->lock());
  List<TxEndpoint, Registered>::remove(*this);
  pool_->transport().tx_flows.discard(*this);
  guard.unlock();
  // Its sends refer to the flows' address handles.
  plain_.reset();
  guard.lock();
  reset_sender();
}

// The real queue pair has been reset or destroyed.
void RdQp::reset_sender() {
  pool_->reset(static_cast<TxEndpoint&>(*this));
  pool_->drain();
  pool_->transport().ud.forget(*this);
}

Admission RdQp::admit(uint32_t /*recv_qpn*/, uint32_t /*source*/) {
  const ibv_qp_state state = state_;
  const bool early = state == IBV_QPS_RESET || state == IBV_QPS_INIT;
  const bool gone = state == IBV_QPS_ERR || attr_.pkey_index != 0;
  return {.status = early  ? wire::Status::not_ready
                    : gone ? wire::Status::gone
                           : wire::Status::ok,
          .access = static_cast<uint8_t>(access_given_ ? attr_.qp_access_flags & kRemoteAccess
                                                       : implied_access_),
          .qkey = attr_.qkey,
          .qp_num = RxEndpoint::number,
          .version_seen = version_,
          .version = &version_};
}

// Returns null for an address handle that is not this context's.
[[gnu::always_inline]] inline TxFlow* RdQp::find_flow(const ibv_ah* ah, uint32_t qp_num) {
  if (ah == last_ah_ && last_flow != nullptr && last_flow->key.number == qp_num &&
      last_removals_ == addresses_.removals()) [[likely]] {
    return last_flow;
  }
  return look_up_flow(ah, qp_num & kNumberBits);
}

TxFlow* RdQp::look_up_flow(const ibv_ah* ah, uint32_t qp_num) {
  const Path* path = addresses_.find(ah);
  if (path == nullptr) return nullptr;
  last_flow = nullptr;
  last_ah_ = ah;
  last_removals_ = addresses_.removals();
  TxFlowTable& table = pool_->transport().tx_flows;
  if (attr_.pkey_index == 0) return &table.flow_to(*this, *path, qp_num);
  return &table.flow_to(*this, {path->attr, path->route, kOtherPartition}, qp_num);
}

[[gnu::always_inline]] inline void RdQp::enqueue(TxFlow& flow, const ibv_send_wr& wr, uint32_t qkey,
                                                 bool simple, bool is_last) {
  SendWqe& wqe = TxEndpoint::queue.add(flow.order, wr, simple);
  wqe.record.qkey = (qkey & kOwnQkey) != 0 ? attr_.qkey : qkey;
  if (attr_.qp_state == IBV_QPS_ERR) [[unlikely]] {
    return pool_->transport().scheduler.complete(flow.order, wqe, IBV_WC_WR_FLUSH_ERR);
  }
  pool_->transport().enqueue(flow, wqe, is_last);
}

[[gnu::always_inline]] inline int RdQp::add(const ibv_send_wr& wr) {
  const bool simple = TxEndpoint::queue.is_simple(wr);
  if (!simple) [[unlikely]] {
    // In ibv_send_wr the address shares a union with RDMA's fields.
    if (wr.opcode != IBV_WR_SEND && wr.opcode != IBV_WR_SEND_WITH_IMM) return EINVAL;
    if (const int error = TxEndpoint::queue.check(wr)) return error;
  }
  TxFlow* flow = find_flow(wr.wr.ud.ah, wr.wr.ud.remote_qpn);
  if (flow == nullptr) return EINVAL;
  enqueue(*flow, wr, wr.wr.ud.remote_qkey, simple, wr.next == nullptr);
  return 0;
}

int RdQp::add_all(std::span<const Work> batch) {
  for (const Work& work : batch) {
    if (find_flow(work.ah, work.qp_num) == nullptr) return EINVAL;
  }
  for (const Work& work : batch) {
    enqueue(*find_flow(work.ah, work.qp_num), work.wr, work.qkey,
            TxEndpoint::queue.is_simple(work.wr), &work == &batch.back());
  }
  return 0;
}

int RdQp::post_recv(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  if (!own_queue_ || state_.load(std::memory_order_relaxed) == IBV_QPS_RESET) [[unlikely]] {
    return QueuePair::post_recv(wr, bad_wr);
  }
  const int error = own_queue_->post(wr, bad_wr);
  if (state_.load(std::memory_order_relaxed) == IBV_QPS_ERR) [[unlikely]] {
    flush_receives();
  }
  return error;
}

void RdQp::flush_receives() try {
  own_queue_->flush(&cq, RxEndpoint::number);
} catch (const std::exception&) {
  // Only the event of an overrun CQ can be lost here.
}

void RdQp::modify(ibv_qp_attr& attr, int mask) {
  ibv_qp_attr next{};
  {
    const Guard guard(pool_->lock());
    pool_->progress();
    next = attr_;
  }
  apply_modification(IBV_QPT_UD, ctx_.device.limits().phys_port_cnt, next, attr, mask);
  ibv_port_attr link{};
  if (next.qp_state == IBV_QPS_RTS)
    check(ibv_query_port(ctx_.device.context(), next.port_num, &link));
  const uint64_t fresh_incarnation = random_id();
  // A real UD queue pair has no access flags.
  const int real_mask = mask & ~IBV_QP_ACCESS_FLAGS;
  if (plain_ && real_mask != 0) plain_->modify(attr, real_mask);

  const Guard guard(pool_->lock());
  const ibv_qp_state before = state_.exchange(next.qp_state);
  attr_ = next;
  ++version_;
  access_given_ =
      next.qp_state != IBV_QPS_RESET && (access_given_ || (mask & IBV_QP_ACCESS_FLAGS) != 0);
  if (next.qp_state == IBV_QPS_RTS) ud.mtu = 128U << link.active_mtu;
  if (next.qp_state == IBV_QPS_RESET && before != IBV_QPS_RESET) {
    TxEndpoint::incarnation = RxEndpoint::incarnation = fresh_incarnation;
  }
  enter(before, next.qp_state);
}

void RdQp::enter(ibv_qp_state before, ibv_qp_state state) {
  if (state == before || (state != IBV_QPS_RESET && state != IBV_QPS_ERR)) {
    return pool_->review_admissions();
  }
  if (state == IBV_QPS_RESET) {
    reset_sender();
  } else {
    pool_->transport().tx_flows.flush(*this);
  }
  pool_->reset(static_cast<RxEndpoint&>(*this));
  if (own_queue_) {
    own_queue_->flush(state == IBV_QPS_ERR ? &cq : nullptr, RxEndpoint::number);
  } else if (state == IBV_QPS_ERR) {
    ctx_.events->raise(IBV_EVENT_QP_LAST_WQE_REACHED, &proxy_.qp);
  }
}

}  // namespace verbshim
