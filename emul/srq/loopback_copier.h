#pragma once

#include "emul/context/device_context.h"
#include "emul/device/loopback.h"
#include "emul/srq/bounce_pool.h"

namespace verbshim {

// Copies a staged message into an entry that the CPU cannot write, by sending it over a loopback
// connection. The entry is lent for just that long, so any member can still take any entry. One
// copy runs at a time. The ReceiveQueue's lock guards it.
class LoopbackCopier {
 public:
  // The copy that is under way.
  struct Copy {
    Slot* source = nullptr;
    Loan target{};
    uint32_t done = 0;  // The offset reached, in both.
    uint32_t end = 0;
    std::optional<ibv_wc_status> result;  // Set when it has ended.
  };

  // Its requests have this `wr_id`.
  LoopbackCopier(const DeviceContext& ctx, ibv_pd* pd, uint64_t wr_id)
      : ctx_(ctx), pd_(pd), wr_id_(wr_id) {}

  [[nodiscard]] bool is_busy() const { return copy_.source != nullptr; }
  [[nodiscard]] bool is_connected() const { return loopback_ && !broken_; }
  [[nodiscard]] bool awaits_connection() const {
    return is_busy() && !copy_.result && !is_connected();
  }
  [[nodiscard]] const Copy& copy() const { return copy_; }

  // Its completions go to `cq`. A failure ends the copy that is under way, and returns false.
  bool connect(ControlSection& section, ibv_cq* cq);
  // Takes the oldest entry for the bytes of `source` from `offset` to `end`.
  void start(RecvWqeQueue& entries, Slot& source, uint32_t offset, uint32_t end);
  void on_completion(const ibv_wc& wc);
  // The caller has dealt with the result, and with the loan.
  void finish() { copy_.source = nullptr; }
  // Stops the device and gives the entry back. Returns the source, unless its copy ended first.
  Slot* abandon(ControlSection& section, RecvWqeQueue& entries);

 private:
  void disconnect(ControlSection& section);
  void advance();

  const DeviceContext& ctx_;
  ibv_pd* const pd_;
  const uint64_t wr_id_;
  std::unique_ptr<Loopback> loopback_;
  bool broken_ = false;
  uint32_t sends_ = 0;            // Its sends that have not completed.
  uint32_t bytes_in_flight_ = 0;  // Of the one piece that has been sent.
  Copy copy_;
};

}  // namespace verbshim
