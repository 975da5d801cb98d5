#pragma once

#include "emul/context/device_context.h"
#include "emul/qp/inline_sender.h"
#include "emul/qp/work_batch.h"

namespace verbshim {

class QueuePair;

// The kernel numbers its objects from zero, so no real one has this handle.
inline constexpr uint32_t kProxyHandle = 0xfffffffe;

// What the program holds in place of a vendor's queue pair. Programs and librdmacm read its `srq`
// and `recv_cq`, and vendors cast those fields to types of their own, so one struct cannot serve
// both.
struct QpProxy {
  union {
    ibv_qp qp;
    ibv_qp_ex ex;
    std::byte room[512];  // libibverbs keeps a flag behind ibv_qp_ex, which grows between releases.
  };
  QueuePair* owner;
  ibv_qp* sends_through;  // The real queue pair, if sends need no emulation.
  WorkBatch batch;        // What the emulated ibv_wr_*() calls have built so far.

  static QpProxy* of(ibv_qp* qp) {
    return qp->handle == kProxyHandle ? reinterpret_cast<QpProxy*>(qp) : nullptr;
  }
};

// The base of every emulated queue pair. It owns the proxy, and each kind says which lock guards
// its state. Posting returns an errno; the other calls throw.
class QueuePair : NonCopyable {
 public:
  virtual ~QueuePair();

  QpProxy& proxy() { return proxy_; }

  // The real queue pair that takes the sends, with or without a copy of their inline data, or null.
  [[nodiscard]] ibv_qp* sender() const { return inline_ ? inline_->qp() : proxy_.sends_through; }
  void emulate_inline_data(const ibv_qp_cap& cap);

  virtual int post_send(ibv_send_wr* wr, ibv_send_wr** bad_wr);
  virtual int post_recv(ibv_recv_wr* wr, ibv_recv_wr** bad_wr);
  // Posts the whole batch or, on an error, none of it.
  virtual int post_all(std::span<const Work> /*batch*/) { return EINVAL; }
  virtual void modify(ibv_qp_attr& attr, int mask) = 0;
  virtual void query(ibv_qp_attr& attr, int mask, ibv_qp_init_attr& init) = 0;
  // The part of destruction that the device may refuse.
  virtual void close() {}
  // The vendor's queue pair, for the verbs that need no emulation. May be null.
  virtual ibv_qp* real() { return nullptr; }
  virtual void note_multicast() {}
  // The device has reported that the real queue pair is in error.
  virtual void note_fatal() {}

 protected:
  QueuePair(DeviceContext& ctx, const ibv_qp_init_attr_ex& attr);

  // Puts the program's view of the queue pair over what the device reported.
  void describe(ibv_qp_attr& attr, ibv_qp_init_attr& init) const;

  DeviceContext& ctx_;
  QpProxy proxy_;

 private:
  std::unique_ptr<InlineSender> inline_;
};

}  // namespace verbshim
