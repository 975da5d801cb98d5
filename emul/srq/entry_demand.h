#pragma once

#include <algorithm>

#include "emul/srq/recv_wqe_queue.h"

namespace verbshim {

// How many entries the program keeps posted, and how long they are. The ReceiveQueue's lock
// guards it.
class EntryDemand {
 public:
  struct Peak {
    uint32_t depth = 0;
    uint32_t length = 0;

    bool operator==(const Peak&) const = default;
  };

  // What staging is sized for. No posted entry passes it.
  [[nodiscard]] const Peak& current() const { return current_; }
  // The peak since observe(). A depth above half of current(), or a length above a quarter of it,
  // is rounded up to current(), so that later posts need no tracking.
  [[nodiscard]] const Peak& recent() const { return recent_; }

  void set(const Peak& peak) { current_ = recent_ = peak; }

  void note(const Peak& post) {
    recent_.depth =
        post.depth > current_.depth / 2 ? current_.depth : std::max(recent_.depth, post.depth);
    recent_.length =
        post.length > long_entry() ? current_.length : std::max(recent_.length, post.length);
  }

  void observe(const RecvWqeQueue& entries) {
    // An entry on loan may come back, and its length is not at hand.
    if (entries.loaned() != 0) return set(current_);
    recent_ = {};
    note({.depth = entries.size(), .length = entries.longest(long_entry())});
  }

 private:
  [[nodiscard]] uint32_t long_entry() const { return current_.length / 4; }

  Peak current_;
  Peak recent_;
};

}  // namespace verbshim
