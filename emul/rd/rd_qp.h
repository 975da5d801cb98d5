#pragma once

#include "emul/pool/pooled_send_qp.h"
#include "emul/rd/addresses.h"
#include "emul/srq/shared_queue.h"
#include "emul/srq/staged_qp.h"

namespace verbshim {

// A UD queue pair made reliable. It owns the real one, which stays underneath for its number, for
// multicast and for peers without RD, and a receive queue unless it has an SRQ. The pool's lock
// guards its state.
class RdQp final : public PooledSendQp<RdQp>, private RxEndpoint {
 public:
  // `srq` may be null.
  RdQp(const std::shared_ptr<Pool>& pool, const Addresses& addresses, SharedQueue* srq,
       CompletionQueue& send_cq, CompletionQueue& recv_cq, ibv_qp_init_attr_ex& attr);
  ~RdQp() override;

  int post_recv(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) override;
  void modify(ibv_qp_attr& attr, int mask) override;
  void close() override;
  ibv_qp* real() override { return plain_ ? plain_->get() : nullptr; }
  void note_multicast() override { plain_->limit_depth(UINT32_MAX); }

 private:
  friend PooledSendQp;
  RdQp(std::unique_ptr<ReceiveQueue> own_queue, const std::shared_ptr<Pool>& pool,
       const Addresses& addresses, SharedQueue* srq, CompletionQueue& send_cq,
       CompletionQueue& recv_cq, ibv_qp_init_attr_ex& attr);

  int add(const ibv_send_wr& wr);
  int add_all(std::span<const Work> batch);
  static void end_post() {}
  Admission admit(uint32_t recv_qpn, uint32_t source) override;
  void take_number(ibv_qp_init_attr_ex& attr, CompletionQueue& recv_cq);
  TxFlow* find_flow(const ibv_ah* ah, uint32_t qp_num);
  TxFlow* look_up_flow(const ibv_ah* ah, uint32_t qp_num);
  void enqueue(TxFlow& flow, const ibv_send_wr& wr, uint32_t qkey, bool simple, bool is_last);
  void enter(ibv_qp_state before, ibv_qp_state state);
  void reset_sender();
  void flush_receives();

  const Addresses& addresses_;
  const std::unique_ptr<ReceiveQueue> own_queue_;
  CqUse receives_;
  std::unique_ptr<StagedQp> plain_;
  Owned<ibv_qp> placeholder_;  // Holds the number on iWARP, which has no UD.

  std::atomic<ibv_qp_state> state_{IBV_QPS_RESET};  // A copy, for posts of receives, with no lock.
  std::atomic<uint32_t> version_{0};                // Each modify makes admissions out of date.
  const uint8_t implied_access_;                    // What peers may do until access flags are set.
  bool access_given_ = false;
  const ibv_ah* last_ah_ = nullptr;  // It led to `last_flow`, at this count of destroyed handles.
  uint64_t last_removals_ = 0;
};

}  // namespace verbshim
