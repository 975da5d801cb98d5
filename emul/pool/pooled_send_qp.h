#pragma once

#include "emul/pool/pool.h"

namespace verbshim {

// The base of a queue pair that sends through the pool. It owns the attributes and, as a
// TxEndpoint, the send queue; the pool's lock guards both. `Qp` supplies these, under that lock:
//   int add(const ibv_send_wr&)         checks and queues one request, or returns an errno;
//   int add_all(std::span<const Work>)  queues a checked batch whole, or returns an errno;
//   void end_post()                     follows each call's requests.
template <typename Qp>
class PooledSendQp : public QueuePair, protected TxEndpoint {
 public:
  int post_send(ibv_send_wr* wr, ibv_send_wr** bad_wr) final try {
    const Guard guard(pool_->lock());
    int error = can_send() ? 0 : EINVAL;
    for (; wr != nullptr && error == 0; wr = wr->next) {
      error = queue.room() == 0 ? ENOMEM : self().add(*wr);
      if (error != 0) break;
    }
    if (error != 0) *bad_wr = wr;
    self().end_post();
    pool_->transport().transmit();
    return error;
  } catch (const std::exception& error) {
    *bad_wr = wr;
    return errno_of(error);
  }

  int post_all(std::span<const Work> batch) final try {
    const Guard guard(pool_->lock());
    int error = can_send() ? queue.check(batch) : EINVAL;
    if (error == 0) error = self().add_all(batch);
    self().end_post();
    pool_->transport().transmit();
    return error;
  } catch (const std::exception& error) {
    return errno_of(error);
  }

  void query(ibv_qp_attr& attr, int /*mask*/, ibv_qp_init_attr& init) final {
    const Guard guard(pool_->lock());
    attr = attr_;
    describe(attr, init);
    init.cap = attr.cap = cap_;
    init.sq_sig_all = signal_all_ ? 1 : 0;
  }

 protected:
  // `attr` has the receive capacities to show, and gets the send capacities that are granted.
  PooledSendQp(std::shared_ptr<Pool> pool, wire::Service kind, CompletionQueue& send_cq,
               ibv_qp_init_attr_ex& attr)
      : QueuePair(pool->ctx(), attr),
        TxEndpoint(ctx_, kind, send_cq, attr),
        pool_(std::move(pool)),
        cap_(attr.cap),
        signal_all_(attr.sq_sig_all != 0),
        sends_(*pool_, send_cq, true) {
    incarnation = random_id();
  }

  [[nodiscard]] bool can_send() const {
    return attr_.qp_state == IBV_QPS_RTS || attr_.qp_state == IBV_QPS_ERR;
  }

  const std::shared_ptr<Pool> pool_;
  const ibv_qp_cap cap_;
  ibv_qp_attr attr_{};

 private:
  Qp& self() { return static_cast<Qp&>(*this); }

  const bool signal_all_;
  CqUse sends_;
};

}  // namespace verbshim
