#pragma once

#include "emul/qp/queue_pair.h"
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

// An emulated SRQ. It owns the proxy and the receive queue, which has the lock.
class SharedQueue : NonCopyable {
 public:
  // Writes the sizes that it grants back to `attr`.
  SharedQueue(DeviceContext& ctx, ibv_pd* pd, ibv_srq_attr& attr, void* srq_context);
  virtual ~SharedQueue();

  ibv_srq* srq() { return &proxy_.srq; }
  ReceiveQueue& queue() { return queue_; }
  // Zero unless this is an XRC SRQ.
  [[nodiscard]] virtual uint32_t number() const { return 0; }

 private:
  SrqProxy proxy_{};
  ReceiveQueue queue_;
};

}  // namespace verbshim
