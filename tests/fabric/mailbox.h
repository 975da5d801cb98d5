#pragma once

#include "tests/support/support.h"

namespace verbshim::test {

// One length on each side of the limit up to which the plugin copies messages.
constexpr size_t kShort = 100;
constexpr size_t kLong = 20'000;

// Of message `id` in a stream that has both.
constexpr size_t length_of(uint64_t id) { return id % 7 == 5 ? kLong : kShort + id; }

struct MailboxSpec {
  uint32_t depth = 16;
  size_t capacity = kLong;  // Of one message.
  ibv_comp_channel* channel = nullptr;
};

// The buffers and completions of a send queue. A message is named by the seed of its payload.
class Outbox {
 public:
  Outbox(const Device& device, const MailboxSpec& spec);

  [[nodiscard]] ibv_cq* cq() const { return cq_.get(); }
  // A buffer holding the message. It is used again `depth` calls later.
  ibv_sge compose(uint64_t seed, size_t length);
  // The next completion's status. Throws unless it is for request `id`.
  [[nodiscard]] ibv_wc_status outcome(uint64_t id) const;
  // Throws unless the next `count` completions are successes, for requests `first` and up.
  void confirm(uint64_t first, uint64_t count = 1) const;

 private:
  MailboxSpec spec_;
  Cq cq_;
  Buffer buffer_;
  size_t composed_ = 0;
};

// The buffers and completions of a receive queue.
class Inbox {
 public:
  // `header` bytes come before the payload in each buffer.
  Inbox(const Device& device, ibv_pd* pd, const MailboxSpec& spec, size_t header);

  [[nodiscard]] ibv_cq* cq() const { return cq_.get(); }
  [[nodiscard]] uint8_t* header_of(const ibv_wc& wc) const;

  // Posts the next buffers in turn. Queue is ibv_qp or ibv_srq.
  template <class Queue>
  void post(Queue* queue, uint32_t count) {
    for (; count != 0; --count, ++posted_) {
      post_recv(queue, posted_, buffer_.sge(offset_of(posted_), slot_size_));
    }
  }

  // Posts the buffer that `wc` names: receives from several senders may complete out of order.
  template <class Queue>
  void post_again(Queue* queue, const ibv_wc& wc) const {
    post_recv(queue, wc.wr_id + depth_, buffer_.sge(offset_of(wc.wr_id), slot_size_));
  }

  // Throws unless `wc` reports that message, whole, in the buffer that it names.
  void verify(const ibv_wc& wc, uint64_t seed, size_t length) const;

 private:
  [[nodiscard]] size_t offset_of(uint64_t id) const { return id % depth_ * slot_size_; }

  uint32_t depth_;
  size_t header_;
  size_t slot_size_;
  Cq cq_;
  Buffer buffer_;
  uint64_t posted_ = 0;
};

// True if nothing completes for long enough that a wrong completion would have come.
bool stays_empty(ibv_cq* cq);

// Throws std::runtime_error unless the two are equal.
void require_equal(const char* what, uint64_t actual, uint64_t expected);

}  // namespace verbshim::test
