#pragma once

#include <optional>

#include "emul/pool/pool.h"
#include "emul/queue_pair.h"
#include "emul/rd/addresses.h"
#include "emul/srq/shared_queue.h"
#include "emul/srq/staged_qp.h"

namespace verbshim {

// A UD queue pair made reliable. The real one stays underneath for its number, for multicast and
// for peers without RD. The pool's lock guards this one's state.
class RdQp final : public QueuePair, private Sender, private Receiver {
 public:
  // `srq` may be null.
  RdQp(const std::shared_ptr<Pool>& pool, const Addresses& addresses, SharedQueue* srq,
       CompletionQueue& send_cq, CompletionQueue& recv_cq, ibv_qp_init_attr_ex& attr);
  ~RdQp() override;

  int post_send(ibv_send_wr* wr, ibv_send_wr** bad_wr) override;
  int post_all(std::span<const Work> batch) override;
  int post_recv(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) override;
  void modify(ibv_qp_attr& attr, int mask) override;
  void query(ibv_qp_attr& attr, int mask, ibv_qp_init_attr& init) override;
  void close() override;
  ibv_qp* real() override { return plain_ ? plain_->get() : nullptr; }
  void note_multicast() override { plain_->limit_depth(UINT32_MAX); }

 private:
  struct Parts {
    std::shared_ptr<Pool> pool;
    std::unique_ptr<ReceiveQueue> own_queue;
  };
  RdQp(Parts parts, const Addresses& addresses, SharedQueue* srq, CompletionQueue& send_cq,
       CompletionQueue& recv_cq, ibv_qp_init_attr_ex& attr);

  Admission admit(uint32_t via, uint32_t source) override;
  void take_number(ibv_qp_init_attr_ex& attr, CompletionQueue& recv_cq);
  [[nodiscard]] bool can_send() const;
  Flow* find_flow(const ibv_ah* ah, uint32_t qp_num);
  void enqueue(Flow& flow, const ibv_send_wr& wr, uint32_t qkey, bool is_last);
  void enter(ibv_qp_state before, ibv_qp_state state);
  void flush_receives();

  const Addresses& addresses_;
  const std::shared_ptr<Pool> pool_;
  const std::unique_ptr<ReceiveQueue> own_queue_;
  std::optional<SharedQueue::Use> srq_;
  CqUse sends_;
  CqUse receives_;
  std::unique_ptr<StagedQp> plain_;
  Owned<ibv_qp> placeholder_;  // Holds the number on iWARP, which has no UD.

  const ibv_qp_cap cap_;
  const bool signal_all_;
  ibv_qp_attr attr_{};
  std::atomic<ibv_qp_state> state_{IBV_QPS_RESET};  // Also read without the lock.
  std::atomic<uint32_t> changes_{0};
  const uint8_t implied_access_;
  bool access_given_ = false;
  const ibv_ah* last_ah_ = nullptr;
  uint64_t last_removals_ = 0;
};

}  // namespace verbshim
