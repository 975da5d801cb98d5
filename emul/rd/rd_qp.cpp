#include "emul/rd/rd_qp.h"

#include "emul/log.h"
#include "emul/qp_states.h"
#include "emul/random.h"

namespace verbshim {
namespace {

constexpr uint32_t kOwnQkey = 1U << 31;  // In a send: use the queue pair's.
constexpr uint32_t kNumberBits = 0xffffff;
constexpr uint32_t kPlainSends = 128;
// Under `require` only strangers send plain UD, so it gets little memory until a group is joined.
constexpr uint32_t kPlainDepthForStrangers = 64;
constexpr int kMostNumbersTried = 16;

std::unique_ptr<ReceiveQueue> own_queue(Host& host, ibv_qp_init_attr_ex& attr) {
  const ibv_device_attr& limits = host.device.limits();
  ibv_qp_cap& cap = attr.cap;
  if (cap.max_recv_wr > static_cast<uint32_t>(limits.max_qp_wr) ||
      cap.max_recv_sge > std::min<uint32_t>(limits.max_sge, kMaxReceiveSge)) {
    fail(EINVAL);
  }
  cap.max_recv_sge = std::max(cap.max_recv_sge, 1U);
  return std::make_unique<ReceiveQueue>(host, attr.pd, cap.max_recv_wr, cap.max_recv_sge, nullptr);
}

// A program that asks for RDMA on a UD queue pair knows what it has; any other has opened nothing.
uint8_t implied_access(const ibv_qp_init_attr_ex& attr) {
  constexpr uint64_t kSends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
  const bool extended = (attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0;
  return extended && (attr.send_ops_flags & ~kSends) != 0 ? kRemoteAccess : 0;
}

ibv_qp_cap shown_cap(ibv_qp_cap& cap, bool on_srq) {
  if (on_srq) cap.max_recv_wr = cap.max_recv_sge = 0;
  return cap;
}

}  // namespace

RdQp::RdQp(const std::shared_ptr<Pool>& pool, const Addresses& addresses, SharedQueue* srq,
           CompletionQueue& send_cq, CompletionQueue& recv_cq, ibv_qp_init_attr_ex& attr)
    : RdQp(Parts{pool, srq != nullptr ? nullptr : own_queue(pool->host(), attr)}, addresses, srq,
           send_cq, recv_cq, attr) {
  // The object is whole by now, so the destructor runs if this throws.
  pool_->open();
  take_number(attr, recv_cq);
  log(LogLevel::info, "%s: reliable datagrams on queue pair %u", host_.device.name(),
      proxy_.qp.qp_num);
}

RdQp::RdQp(Parts parts, const Addresses& addresses, SharedQueue* srq, CompletionQueue& send_cq,
           CompletionQueue& recv_cq, ibv_qp_init_attr_ex& attr)
    : QueuePair(parts.pool->host(), attr),
      Sender(host_.device, wire::Service::rd, attr.pd, send_cq, attr.cap, attr.sq_sig_all != 0),
      Receiver(wire::Service::rd, srq != nullptr ? srq->queue().pd() : attr.pd,
               srq != nullptr ? srq->queue() : *parts.own_queue, recv_cq),
      addresses_(addresses),
      pool_(std::move(parts.pool)),
      own_queue_(std::move(parts.own_queue)),
      sends_(*pool_, send_cq, true),
      receives_(*pool_, recv_cq, true),
      cap_(shown_cap(attr.cap, srq != nullptr)),
      signal_all_(attr.sq_sig_all != 0),
      implied_access_(implied_access(attr)) {
  if (srq != nullptr) srq_.emplace(*srq);
  replies = this;
  max_sge = Receiver::queue.query().max_sge;
  falls_back = host_.options.rd == RdMode::prefer;
  Sender::incarnation = Receiver::incarnation = random_id();
}

// Other processes may hold every port that a number selects, and then another number is tried.
void RdQp::take_number(ibv_qp_init_attr_ex& attr, CompletionQueue& recv_cq) {
  std::vector<std::unique_ptr<StagedQp>> unlucky;
  std::vector<Owned<ibv_qp>> unlucky_placeholders;
  for (int tries = 0; tries < kMostNumbersTried; ++tries) {
    ibv_qp_init_attr_ex real = attr;
    real.comp_mask &= ~IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    real.send_cq = pool_->plain_cq();
    real.cap = {kPlainSends, 1, cap_.max_send_sge, 1, 0};
    if (host_.device.is_iwarp()) {
      real.cap.max_send_wr = 1;
      unlucky_placeholders.push_back(std::move(placeholder_));
      placeholder_ = host_.device.create_hidden_qp(attr.pd, real.send_cq, real.send_cq, real.cap);
    } else {
      unlucky.push_back(std::move(plain_));
      plain_ = std::make_unique<StagedQp>(Receiver::queue, recv_cq, real, proxy_.qp, false);
      if (!falls_back) plain_->limit_depth(kPlainDepthForStrangers);
    }
    const Guard guard(pool_->lock());
    plain_qp = this->real();
    plain_room = kPlainSends;
    proxy_.qp.qp_num = (plain_ ? plain_qp : placeholder_.get())->qp_num;
    Sender::number = Receiver::number = proxy_.qp.qp_num;
    if (pool_->add(static_cast<Receiver&>(*this))) return pool_->add(static_cast<Sender&>(*this));
  }
  pool_->fail_for_lack_of_ports();
}

void RdQp::close() {
  pool_->linger(this);
  const Guard guard(pool_->lock());
  pool_->progress();
}

RdQp::~RdQp() {
  {
    const Guard guard(pool_->lock());
    pool_->remove(static_cast<Receiver&>(*this));
    pool_->flush(*this);
    Sender::queue.clear();
  }
  // Its sends refer to the flows' address handles.
  plain_.reset();
  const Guard guard(pool_->lock());
  pool_->forget_plain_sends(*this);
  pool_->remove(static_cast<Sender&>(*this));
}

Admission RdQp::admit(uint32_t /*via*/, uint32_t /*source*/) {
  const ibv_qp_state state = state_;
  const bool early = state == IBV_QPS_RESET || state == IBV_QPS_INIT;
  return {.verdict = early                  ? wire::Verdict::not_ready
                     : state == IBV_QPS_ERR ? wire::Verdict::gone
                                            : wire::Verdict::ok,
          .access = static_cast<uint8_t>(access_given_ ? attr_.qp_access_flags & kRemoteAccess
                                                       : implied_access_),
          .qkey = attr_.qkey,
          .qp_num = Receiver::number,
          .seen = changes_,
          .guard = &changes_};
}

inline bool RdQp::can_send() const {
  const ibv_qp_state state = state_.load(std::memory_order_relaxed);
  return state == IBV_QPS_RTS || state == IBV_QPS_ERR;
}

// Returns null for an address handle that is not this context's.
inline Flow* RdQp::find_flow(const ibv_ah* ah, uint32_t qp_num) {
  qp_num &= kNumberBits;
  if (ah == last_ah_ && last_flow != nullptr && last_flow->key.number == qp_num &&
      last_removals_ == addresses_.removals()) [[likely]] {
    return last_flow;
  }
  const Destination* destination = addresses_.find(ah);
  if (destination == nullptr) return nullptr;
  last_flow = nullptr;
  last_ah_ = ah;
  last_removals_ = addresses_.removals();
  return &pool_->flow_to(*this, *destination, qp_num);
}

[[gnu::always_inline]] inline void RdQp::enqueue(Flow& flow, const ibv_send_wr& wr, uint32_t qkey,
                                                 bool is_last) {
  Request& request = Sender::queue.add(wr, host_.regions);
  request.record.qkey = (qkey & kOwnQkey) != 0 ? attr_.qkey : qkey;
  if (state_.load(std::memory_order_relaxed) == IBV_QPS_ERR) [[unlikely]] {
    return pool_->finish(*this, request, IBV_WC_WR_FLUSH_ERR);
  }
  pool_->enqueue(flow, request, is_last);
}

int RdQp::post_send(ibv_send_wr* wr, ibv_send_wr** bad_wr) try {
  const Guard guard(pool_->lock());
  int error = can_send() ? 0 : EINVAL;
  for (; wr != nullptr && error == 0; wr = wr->next) {
    // In ibv_send_wr the address shares its place with RDMA's fields.
    const bool is_send = wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM;
    error = Sender::queue.room() == 0 ? ENOMEM : is_send ? Sender::queue.check(*wr) : EINVAL;
    Flow* flow = error == 0 ? find_flow(wr->wr.ud.ah, wr->wr.ud.remote_qpn) : nullptr;
    if (flow == nullptr) [[unlikely]] {
      if (error == 0) error = EINVAL;
      break;
    }
    enqueue(*flow, *wr, wr->wr.ud.remote_qkey, wr->next == nullptr);
  }
  if (error != 0) *bad_wr = wr;
  pool_->transmit();
  return error;
} catch (const std::exception& error) {
  *bad_wr = wr;
  return errno_of(error);
}

int RdQp::post_all(std::span<const Work> batch) try {
  const Guard guard(pool_->lock());
  if (!can_send()) return EINVAL;
  if (const int error = Sender::queue.check(batch)) return error;
  for (const Work& work : batch) {
    if (find_flow(work.ah, work.qp_num) == nullptr) return EINVAL;
  }
  for (const Work& work : batch) {
    enqueue(*find_flow(work.ah, work.qp_num), work.wr, work.qkey, &work == &batch.back());
  }
  pool_->transmit();
  return 0;
} catch (const std::exception& error) {
  return errno_of(error);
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
  own_queue_->flush(&cq, Receiver::number);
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
  apply_modification(IBV_QPT_UD, host_.device.limits().phys_port_cnt, next, attr, mask);
  ibv_port_attr link{};
  if (next.qp_state == IBV_QPS_RTS)
    check(ibv_query_port(host_.device.context(), next.port_num, &link));
  const uint64_t fresh_incarnation = random_id();
  // A real UD queue pair has no access flags.
  const int real_mask = mask & ~IBV_QP_ACCESS_FLAGS;
  if (plain_ && real_mask != 0) plain_->modify(attr, real_mask);

  const Guard guard(pool_->lock());
  const ibv_qp_state before = state_.exchange(next.qp_state);
  attr_ = next;
  ++changes_;
  access_given_ =
      next.qp_state != IBV_QPS_RESET && (access_given_ || (mask & IBV_QP_ACCESS_FLAGS) != 0);
  if (next.qp_state == IBV_QPS_RTS) plain_mtu = 128U << link.active_mtu;
  if (next.qp_state == IBV_QPS_RESET && before != IBV_QPS_RESET) {
    Sender::incarnation = Receiver::incarnation = fresh_incarnation;
  }
  enter(before, next.qp_state);
}

void RdQp::enter(ibv_qp_state before, ibv_qp_state state) {
  if (state == before || (state != IBV_QPS_RESET && state != IBV_QPS_ERR)) {
    return pool_->review_admissions();
  }
  if (state == IBV_QPS_RESET) {
    pool_->reset(static_cast<Sender&>(*this));
    pool_->forget_plain_sends(*this);
  } else {
    pool_->flush(*this);
  }
  pool_->reset(static_cast<Receiver&>(*this));
  if (own_queue_) {
    own_queue_->flush(state == IBV_QPS_ERR ? &cq : nullptr, Receiver::number);
  } else if (state == IBV_QPS_ERR) {
    host_.events->raise(IBV_EVENT_QP_LAST_WQE_REACHED, &proxy_.qp);
  }
}

void RdQp::query(ibv_qp_attr& attr, int /*mask*/, ibv_qp_init_attr& init) {
  const Guard guard(pool_->lock());
  attr = attr_;
  describe(attr, init);
  init.cap = attr.cap = cap_;
  init.sq_sig_all = signal_all_ ? 1 : 0;
}

}  // namespace verbshim
