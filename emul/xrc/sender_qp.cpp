#include "emul/xrc/sender_qp.h"

#include <algorithm>

#include "emul/log.h"
#include "emul/qp_states.h"
#include "emul/random.h"
#include "emul/rd/addresses.h"
#include "emul/xrc/target_table.h"

namespace verbshim {
namespace {

using namespace std::chrono_literals;

constexpr uint8_t kRetryForever = 7;
// Retrying here is software at both ends, so the shortest of hardware's times would never be met.
constexpr Clock::duration kLeastRnrPatience = 50ms;
constexpr Clock::duration kLeastPatience = 1s;

// Nothing on the node knows this number but its peer's receive queue pair.
uint32_t next_number() {
  static std::atomic<uint32_t> count{0};
  static const auto first = static_cast<uint32_t>(random_id() >> 40);
  // A forked child must not count along with its parent and siblings.
  const uint32_t offset = first + static_cast<uint32_t>(getpid()) * 0x9e3779b1U;
  return kFirstXrcSender + (offset + count++) % (kEndOfXrcNumbers - kFirstXrcSender);
}

// InfiniBand's RNR timer: 0.01 ms for code 1, half as much again or so at each step, and 0 longest.
Clock::duration rnr_delay(uint32_t code) {
  code %= 32;
  if (code == 0) code = 32;
  return (code % 2 == 0 || code == 1 ? 10us : 15us) * (1U << (code / 2));
}

ibv_qp_cap without_receives(ibv_qp_cap& cap) {
  cap.max_recv_wr = cap.max_recv_sge = 0;
  return cap;
}

}  // namespace

XrcSenderQp::XrcSenderQp(std::shared_ptr<Pool> pool, CompletionQueue& send_cq,
                         ibv_qp_init_attr_ex& attr)
    : QueuePair(pool->host(), attr),
      Sender(host_.device, wire::Service::xrc, attr.pd, send_cq, attr.cap, attr.sq_sig_all != 0),
      pool_(std::move(pool)),
      sends_(*pool_, send_cq, true),
      cap_(without_receives(attr.cap)),
      signal_all_(attr.sq_sig_all != 0),
      held_(queue.tail()) {
  proxy_.qp.recv_cq = nullptr;
  proxy_.qp.srq = nullptr;
  proxy_.qp.qp_num = number = next_number();
  incarnation = random_id();
  stops_on_error = true;
}

XrcSenderQp::~XrcSenderQp() {
  const Guard guard(pool_->lock());
  attr_.qp_state = IBV_QPS_RESET;
  pool_->remove(static_cast<Sender&>(*this));
}

inline void XrcSenderQp::add(const ibv_send_wr& wr) {
  Request& request = queue.add(wr, host_.regions);
  request.record.qkey = 0;
  request.target = wr.qp_type.xrc.remote_srqn;
}

// A request for another SRQ waits until all before it are complete.
inline void XrcSenderQp::release() {
  if (attr_.qp_state == IBV_QPS_ERR) [[unlikely]] {
    return enter_error();
  }
  while (held_ != queue.tail()) {
    if (last_flow == nullptr || last_flow->key.number != held_->target) [[unlikely]] {
      if (&queue.front() != held_) return;
      try {
        pool_->flow_to(*this, destination_, held_->target);
      } catch (const std::exception&) {
        return pool_->finish(*this, *held_, IBV_WC_LOC_QP_OP_ERR);
      }
    }
    Request& request = *std::exchange(held_, queue.after(held_));
    pool_->enqueue(*last_flow, request, held_ == queue.tail());
  }
}

int XrcSenderQp::post_send(ibv_send_wr* wr, ibv_send_wr** bad_wr) try {
  const Guard guard(pool_->lock());
  int error = can_send() ? 0 : EINVAL;
  for (; wr != nullptr && error == 0; wr = wr->next) {
    error = queue.room() == 0 ? ENOMEM : queue.check(*wr);
    if (error != 0) break;
    add(*wr);
  }
  if (error != 0) *bad_wr = wr;
  release();
  pool_->transmit();
  return error;
} catch (const std::exception& error) {
  *bad_wr = wr;
  return errno_of(error);
}

int XrcSenderQp::post_all(std::span<const Work> batch) try {
  const Guard guard(pool_->lock());
  if (!can_send()) return EINVAL;
  if (const int error = queue.check(batch)) return error;
  for (const Work& work : batch) add(work.wr);
  release();
  pool_->transmit();
  return 0;
} catch (const std::exception& error) {
  return errno_of(error);
}

void XrcSenderQp::retired(ibv_wc_status error) {
  if (attr_.qp_state != IBV_QPS_RTS) return;
  if (error != IBV_WC_SUCCESS) return enter_error();
  release();
}

void XrcSenderQp::enter_error() {
  attr_.qp_state = attr_.cur_qp_state = IBV_QPS_ERR;
  held_ = queue.tail();
  pool_->flush(*this);
}

Clock::duration XrcSenderQp::patience(wire::Verdict verdict, uint32_t rnr_timer) const {
  if (verdict == wire::Verdict::no_receive) {
    if (attr_.rnr_retry == 0) return Clock::duration::zero();
    if (attr_.rnr_retry >= kRetryForever) return Clock::duration::max();
    return std::max(kLeastRnrPatience, attr_.rnr_retry * rnr_delay(rnr_timer));
  }
  if (verdict != wire::Verdict::not_ready || attr_.timeout == 0) return Clock::duration::max();
  const Clock::duration each_try = 4096ns * (int64_t{1} << (attr_.timeout % 32));
  return std::max(kLeastPatience, each_try * (attr_.retry_cnt % 8 + 1));
}

void XrcSenderQp::modify(ibv_qp_attr& attr, int mask) {
  std::unique_lock guard(pool_->lock());
  ibv_qp_attr next = attr_;
  guard.unlock();
  const uint8_t ports = host_.device.limits().phys_port_cnt;
  apply_modification(IBV_QPT_XRC_SEND, ports, next, attr, mask);
  Destination destination;
  if ((mask & IBV_QP_AV) != 0) {
    destination = destination_of(host_.device, attr.ah_attr);
    if (destination.refusal != nullptr) {
      log(LogLevel::error, "%s: XRC cannot use this address: %s", host_.device.name(),
          destination.refusal);
      fail(EHOSTUNREACH);
    }
    // Not sooner: libfabric makes a score of these just to learn their limits.
    pool_->open();
  }

  guard.lock();
  pool_->progress();
  // An error may have come meanwhile.
  apply_modification(IBV_QPT_XRC_SEND, ports, attr_, attr, mask);
  if ((mask & IBV_QP_AV) != 0) {
    destination_ = destination;
    via = attr.dest_qp_num;
  }
  if (attr_.qp_state == IBV_QPS_RESET) {
    pool_->reset(static_cast<Sender&>(*this));
    held_ = queue.tail();
  }
  release();
  pool_->transmit();
}

void XrcSenderQp::query(ibv_qp_attr& attr, int /*mask*/, ibv_qp_init_attr& init) {
  const Guard guard(pool_->lock());
  attr = attr_;
  describe(attr, init);
  init.cap = attr.cap = cap_;
  init.sq_sig_all = signal_all_ ? 1 : 0;
}

}  // namespace verbshim
