#pragma once

#include "emul/device/loopback.h"
#include "emul/pool/pool.h"

namespace verbshim {

// Owns the real queue pair on which one XRC sender binds and invalidates memory windows, and the
// requests that wait for their turn there. It sends nothing. The pool's lock guards it, and the
// constructor and close() let go of that lock meanwhile.
class WindowQueue : NonCopyable {
 public:
  WindowQueue(Pool& pool, TxEndpoint& sender, uint32_t depth);
  // Must come before destruction.
  void close() noexcept;

  // Keeps a copy of the request for the WQE that has just been added.
  void add(const ibv_send_wr& wr);
  // Posts the oldest request, which is that of `wqe`. One runs at a time.
  void start(SendWqe& wqe);
  // The sender's WQEs have been flushed.
  void flush();

 private:
  // Providers read the window's rkey from before the binding, which programs overwrite at once.
  struct Request {
    ibv_send_wr wr;
    ibv_mw window;
    ibv_mr region;
  };

  void on_completion(const ibv_wc& wc);

  Pool& pool_;
  TxEndpoint& sender_;
  boost::circular_buffer<Request> requests_;
  size_t cq_ = 0;
  std::optional<Loopback> loopback_;
  SendWqe* running_ = nullptr;
};

}  // namespace verbshim
