#pragma once

#include <atomic>

#include "emul/queue_pair.h"
#include "emul/srq/receive_queue.h"

namespace verbshim {

class SharedQueue;

// What the program holds in place of a vendor's SRQ.
struct SrqProxy {
  ibv_srq srq;
  SharedQueue* owner;
  ReceiveQueue* queue;  // The owner's.

  static SharedQueue* of(ibv_srq* srq) {
    return srq->handle == kProxyHandle ? reinterpret_cast<SrqProxy*>(srq)->owner : nullptr;
  }
};

// An emulated SRQ.
class SharedQueue {
 public:
  // Writes the sizes that it grants back to `attr`.
  SharedQueue(Host& host, ibv_pd* pd, ibv_srq_attr& attr, void* srq_context);
  virtual ~SharedQueue();
  SharedQueue(const SharedQueue&) = delete;
  SharedQueue& operator=(const SharedQueue&) = delete;

  ibv_srq* srq() { return &proxy_.srq; }
  ReceiveQueue& queue() { return queue_; }
  [[nodiscard]] bool in_use() const { return users_ != 0; }
  // Zero unless this is an XRC SRQ.
  [[nodiscard]] virtual uint32_t number() const { return 0; }

  // Held by each queue pair that is attached.
  class Use {
   public:
    explicit Use(SharedQueue& shared) : shared_(shared) { ++shared.users_; }
    ~Use() { --shared_.users_; }
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;

   private:
    SharedQueue& shared_;
  };

 private:
  SrqProxy proxy_{};
  ReceiveQueue queue_;
  std::atomic<unsigned> users_{0};
};

}  // namespace verbshim
