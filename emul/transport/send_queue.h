#pragma once

#include <boost/intrusive/slist.hpp>

#include "common/list.h"
#include "emul/progress/completion_queue.h"
#include "emul/qp/queue_pair.h"
#include "emul/transport/wire.h"

namespace verbshim {

// One posted send.
struct SendWqe : intrusive::slist_base_hook<intrusive::link_mode<intrusive::normal_link>> {
  // Any of these keeps a WQE from being copied into the next frame.
  enum Trait : uint8_t {
    kRdma = 1 << 0,   // RDMA or an atomic, which the device does.
    kLarge = 1 << 1,  // The device must read the payload, so it goes by rendezvous.
    kFenced = 1 << 2,
    kFailed = 1 << 3,  // It will complete with `status` when its turn comes.
    kLocal = 1 << 4,   // It binds or invalidates a window, and belongs to no flow.
  };

  SendWqe* later = nullptr;  // The next in its CompletionOrder, or among the free WQEs.
  uint64_t wr_id = 0;
  wire::Message record{};  // All but the stream.
  uint32_t sequence = 0;   // In its flow.
  uint8_t traits = 0;
  uint8_t sge_count = 0;
  bool is_inline = false;    // Its one SGE points into the send queue and has no key yet.
  bool is_fast = false;      // A send from one SGE, with no trait, that has never gone out.
  bool transmitted = false;  // At least once, so the peer may have it.
  bool done = false;         // It completes as soon as all before it in its order are done.
  bool signalled = false;
  ibv_wr_opcode opcode = IBV_WR_SEND;
  ibv_wc_status status = IBV_WC_SUCCESS;
  uint32_t target = 0;  // XRC: the SRQ's number.
  uint32_t rkey = 0;    // Also the one that a send invalidates.
  uint64_t remote_address = 0;
  uint64_t compare_add = 0;
  uint64_t swap = 0;
  ibv_sge* sges = nullptr;
  std::byte* inline_data = nullptr;

  // The IBV_ACCESS_REMOTE_* flag that RDMA or an atomic needs.
  [[nodiscard]] unsigned remote_access() const {
    if (opcode == IBV_WR_RDMA_READ) return IBV_ACCESS_REMOTE_READ;
    const bool writes = opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    return writes ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_ATOMIC;
  }
  // A signalled request for the device, with this WQE's SGEs.
  [[nodiscard]] ibv_send_wr to_wr(ibv_wr_opcode device_opcode) const;
  [[nodiscard]] bool refers_to(uint32_t lkey) const;
  void fail(ibv_wc_status cause) {
    is_fast = false;
    traits |= kFailed;
    status = cause;
  }
};

struct WqeFifo
    : intrusive::slist<SendWqe, intrusive::cache_last<true>, intrusive::constant_time_size<false>> {
  [[nodiscard]] bool empty() const { return begin() == end(); }
  SendWqe& pop_front() {
    SendWqe& wqe = front();
    slist::pop_front();
    return wqe;
  }
  // Moves all of `earlier` in front of these.
  void prepend(WqeFifo& earlier) { splice_after(before_begin(), earlier); }
};

class TxEndpoint;
struct HasCompletions;  // Tags orders with WQEs that are done and not yet retired.

// WQEs that complete in the order in which they were posted: all of a queue pair's, or with
// rd_completions = per_peer those of one flow. The pool's lock guards it.
struct CompletionOrder : Link<HasCompletions>, NonCopyable {
  explicit CompletionOrder(TxEndpoint& owner) : sender(owner) {}

  TxEndpoint& sender;
  SendWqe* oldest = nullptr;
  SendWqe** end = &oldest;  // Where the next one is linked.

  // Makes every WQE that is not done fail as flushed.
  void flush() const;
};

// Owns a queue pair's send WQEs. The pool's lock guards it.
class SendQueue {
 public:
  static constexpr uint32_t kMaxInline = 1024;  // Bytes.

  // Checks `cap` against the device, and writes back what it grants.
  SendQueue(const DeviceContext& ctx, ibv_pd* pd, CompletionQueue& cq, ibv_qp_cap& cap,
            bool signal_all);

  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] uint32_t room() const { return capacity_ - size_; }
  [[nodiscard]] uint32_t max_sge() const { return max_sge_; }

  // Returns an errno for a request that hardware would refuse at once.
  [[nodiscard]] int check(const ibv_send_wr& wr) const;
  // The same for a batch, which must fit whole.
  [[nodiscard]] int check(std::span<const Work> batch) const;
  // Lets check() pass the requests that bind and invalidate windows, if the device has them.
  void allow_windows() { send_ops_ = window_ops(ctx_.device); }
  static bool is_local(ibv_wr_opcode opcode) {
    return opcode == IBV_WR_LOCAL_INV || opcode == IBV_WR_BIND_MW;
  }
  // Whether it is a small send from one SGE with no option, which needs no check.
  [[nodiscard]] bool is_simple(const ibv_send_wr& wr) const {
    return wr.opcode == IBV_WR_SEND && wr.num_sge == 1 &&
           (wr.send_flags & ~IBV_SEND_SIGNALED) == 0 && wr.sg_list->length <= wire::kMaxEager &&
           !ctx_.regions.any_unreachable();
  }
  // Adds a request, for which there is room. It is simple, or has been checked.
  SendWqe& add(CompletionOrder& order, const ibv_send_wr& wr, bool simple);

  // Hands the program the completions that are due. Returns the first error among them.
  ibv_wc_status retire(CompletionOrder& order, uint32_t qp_num, PollOutput& output,
                       bool stops_on_error);
  // The same for the oldest alone, which is a send that has succeeded.
  void retire_send(CompletionOrder& order, uint32_t qp_num, PollOutput& output) {
    const SendWqe& wqe = *order.oldest;
    if (wqe.signalled) cq_.emit(output, completion_of(wqe, IBV_WC_SEND, qp_num), Solicited::no);
    free_oldest(order);
    if (order.oldest == nullptr) order.end = &order.oldest;
  }
  // Frees the order's WQEs, which never complete.
  void discard(CompletionOrder& order);

  // Readies a WQE for the device to read or write. Returns the error that the device would give.
  ibv_wc_status prepare_for_device(SendWqe& wqe);
  // Where the payloads of inline WQEs are kept.
  std::span<std::byte> inline_data() { return inline_data_; }
  // Returns false if a key is bad.
  bool copy_payload(const SendWqe& wqe, std::byte* to) const;
  // For a WQE with one SGE. Returns null unless the CPU may read its payload.
  [[gnu::always_inline]] const std::byte* locate_payload(const SendWqe& wqe,
                                                         MrCacheEntry& cached) const {
    if (wqe.is_inline) return wqe.inline_data;
    const ibv_sge& sge = *wqe.sges;
    // Senders in different protection domains share the cache.
    const uint64_t key = uint64_t{pd_handle_} << 32 | sge.lkey;
    if (cached.key != key) [[unlikely]] {
      cached = ctx_.regions.cache_entry(sge.lkey, pd_handle_, false);
      if (cached.key == MrCacheEntry::kNoKey) return nullptr;
      cached.key = key;
    }
    return cached.covers(sge.addr, sge.length) ? cached.at(sge.addr) : nullptr;
  }

 private:
  static ibv_wc completion_of(const SendWqe& wqe, ibv_wc_opcode opcode, uint32_t qp_num) {
    ibv_wc wc{};
    wc.wr_id = wqe.wr_id;
    wc.opcode = opcode;
    wc.byte_len = wqe.record.length;
    wc.qp_num = qp_num;
    return wc;
  }
  void add_slow(SendWqe& wqe, const ibv_send_wr& wr) const;
  void free_oldest(CompletionOrder& order) {
    SendWqe& wqe = *std::exchange(order.oldest, order.oldest->later);
    wqe.later = std::exchange(free_, &wqe);
    --size_;
  }

  const DeviceContext& ctx_;
  ibv_pd* const pd_;
  const uint32_t pd_handle_;
  CompletionQueue& cq_;
  const uint32_t capacity_;
  const uint32_t max_sge_;
  const uint32_t max_read_sge_;
  const uint32_t max_inline_;
  const bool has_atomics_;
  const unsigned always_flags_;
  uint64_t send_ops_ = 0;
  uint32_t size_ = 0;
  std::vector<SendWqe> wqes_;
  std::vector<ibv_sge> sges_;
  std::vector<std::byte> inline_data_;
  Owned<ibv_mr> inline_region_;
  SendWqe* free_ = nullptr;
};

[[gnu::always_inline]] inline SendWqe& SendQueue::add(CompletionOrder& order, const ibv_send_wr& wr,
                                                      bool simple) {
  SendWqe& wqe = *std::exchange(free_, free_->later);
  wqe.later = nullptr;
  *std::exchange(order.end, &wqe.later) = &wqe;
  ++size_;
  wqe.wr_id = wr.wr_id;
  wqe.record.kind = wire::Kind::message;
  wqe.record.flags = 0;
  wqe.traits = 0;
  wqe.sge_count = 1;
  wqe.is_inline = false;
  wqe.is_fast = true;
  wqe.signalled = ((wr.send_flags | always_flags_) & IBV_SEND_SIGNALED) != 0;
  wqe.transmitted = false;
  wqe.done = false;
  wqe.opcode = wr.opcode;
  wqe.status = IBV_WC_SUCCESS;
  if (simple) [[likely]] {
    *wqe.sges = *wr.sg_list;
    wqe.record.length = wr.sg_list->length;
  } else {
    add_slow(wqe, wr);
  }
  return wqe;
}

}  // namespace verbshim
