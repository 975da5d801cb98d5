#pragma once

#include <deque>
#include <tuple>
#include <vector>

#include "emul/transport/wire.h"
#include "tests/support/support.h"

namespace verbshim::test {

using Bytes = std::vector<uint8_t>;

template <class Record>
void append(Bytes& bytes, const Record& record) {
  const auto* start = reinterpret_cast<const uint8_t*>(&record);
  bytes.insert(bytes.end(), start, start + sizeof record);
}

template <class... Records>
Bytes encoded(const Records&... records) {
  Bytes bytes;
  (append(bytes, records), ...);
  return bytes;
}

// One RC connection of a mock pool. It takes whatever the real pool sends, and keeps the records.
class MockLink {
 public:
  static constexpr uint8_t kDepth = wire::kMaxDepth;

  explicit MockLink(const Device& device);

  [[nodiscard]] ibv_qp* qp() const { return qp_.get(); }
  void post_receives();
  [[nodiscard]] Bytes header(uint8_t flags) const {
    return encoded(wire::FrameHeader{posted_, 0, flags});
  }
  // False if the pool did not take it.
  bool send(const Bytes& frame, Send how = {});
  // The oldest record or frame header of this type that has arrived and has not been taken.
  template <class Record>
  std::optional<Record> take() {
    while (const auto wc = try_completion(cq_.get())) on_completion(*wc);
    auto& queue = std::get<std::deque<Record>>(records_);
    if (queue.empty()) return std::nullopt;
    const Record record = queue.front();
    queue.pop_front();
    return record;
  }

  // The frame parser calls this.
  template <class Record>
  bool on(const Record& record, std::span<const std::byte> /*body*/ = {}) {
    std::get<std::deque<Record>>(records_).push_back(record);
    return true;
  }

 private:
  template <class... Records>
  using Queues = std::tuple<std::deque<Records>...>;

  void on_completion(const ibv_wc& wc);

  Cq cq_;
  Buffer memory_;
  Qp qp_;
  uint16_t posted_ = kDepth;
  Queues<wire::FrameHeader, wire::Message, wire::Ack, wire::Open, wire::Cts, wire::Extension>
      records_;
};

}  // namespace verbshim::test
