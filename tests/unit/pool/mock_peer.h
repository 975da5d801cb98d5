#pragma once

#include "tests/unit/fixture.h"
#include "tests/unit/manual_clock.h"
#include "tests/unit/mock_link.h"

namespace verbshim::test {

using namespace std::chrono_literals;

// An RD queue pair on sim1, and a mock pool on sim0 through which a test speaks the protocol.
// The plugin's time stands still.
class MockPeer {
 public:
  static constexpr uint32_t kNumber = 100;  // Of the mock's queue pair.
  static constexpr uint64_t kPool = 7;
  static constexpr uint64_t kIncarnation = 8;
  static constexpr uint64_t kFlow = 9;

  MockPeer();

  [[nodiscard]] wire::Hello hello() const;
  [[nodiscard]] static wire::Answer answer(wire::Status status = wire::Status::ok);
  // Each of these two makes a new connection, in place of the last. The first returns the answer.
  wire::Answer connect(const wire::Hello& request);
  void accept(const Bytes& reply = encoded(answer()));
  wire::Hello next_request();
  void reject(wire::Status status) { cm_.reject(encoded(answer(status))); }
  void hang_up() { cm_.hang_up(); }
  void await_hang_up();

  // Binds stream 0.
  [[nodiscard]] wire::Open open(uint32_t sequence = 0) const;
  // A message of eight bytes.
  struct [[gnu::packed]] Message {
    wire::Message record{wire::Kind::message, 0, 0, sizeof(uint64_t), kQkey, 0};
    uint64_t payload = 0;
  };
  void send_frame(const Bytes& records, uint8_t flags = 0);
  void acknowledge(uint32_t sequence);
  template <class Record>
  std::optional<Record> take() {
    poll();
    return link_->take<Record>();
  }
  template <class Record>
  Record next() {
    for (Deadline deadline;; deadline.pause("a record")) {
      if (const auto record = take<Record>()) return *record;
    }
  }

  // These are the program's side.
  void post_receive(uint64_t id, uint32_t length = 1024) const;
  void post_send(uint64_t id, unsigned flags = IBV_SEND_SIGNALED) const;
  ibv_wc next_completion();
  // Whether there is none, once the plugin is idle.
  bool has_no_completion();

  const ManualClock clock;

 private:
  void poll();

  const ScopedEnv ports_{"VERBSHIM_POOL_PORTS", "20480-20483"};
  const ScopedEnv quiet_{"VERBSHIM_LOG", "error"};
  const Device mock_{"sim0"};
  std::optional<MockLink> link_;
  CmPeer cm_{0, RDMA_PS_IB};
  uint64_t target_incarnation_ = 0;
  std::deque<ibv_wc> completions_;

 public:
  Datagrams program{1};

 private:
  const Ah to_mock_ = program.node.device.make_ah(mock_.gid());
};

// A mock that has gone confirms nothing, and a time-out would never come on a manual clock.
class PoolTest : public PluginTest {
  const ScopedEnv rd_{"VERBSHIM_RD", "require"};
  const ScopedEnv linger_{"VERBSHIM_RD_LINGER", "0ms"};
};

}  // namespace verbshim::test
