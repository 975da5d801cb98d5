#include "emul/cm/connection_manager.h"

#include <gtest/gtest.h>

#include <latch>

namespace verbshim {
namespace {

class Steps : public testing::Test {
 protected:
  void TearDown() override { manager_.stop(); }

  // Supervises as the background thread would, until the steps have left this many marks.
  void run_until(size_t marks) {
    for (const Time end = Clock::now() + 20s; Clock::now() < end;
         std::this_thread::sleep_for(1ms)) {
      const Guard guard(lock_);
      if (done_.size() >= marks) return;
      manager_.supervise(Clock::now());
    }
  }
  void post(ConnectionManager::Key key, char mark, std::latch* awaited = nullptr) {
    const Guard guard(lock_);
    manager_.post(key, [this, mark, awaited] {
      if (awaited != nullptr) manager_.unlocked([awaited] { awaited->wait(); });
      done_ += mark;
    });
  }
  std::string done() {
    const Guard guard(lock_);
    return done_;
  }

  Lock lock_;  // Guards the other two.
  ConnectionManager manager_{lock_};
  std::string done_;
};

TEST_F(Steps, SlowOneHoldsUpOnlyItsOwnKey) {
  std::latch slow_call(1);
  post(1, 'a', &slow_call);
  post(1, 'b');
  post(2, 'c');
  post(2, 'd');
  run_until(2);
  EXPECT_EQ(done(), "cd");
  slow_call.count_down();
  run_until(4);
  EXPECT_EQ(done(), "cdab");
}

TEST_F(Steps, OneThatIsRunNowGoesAheadOfThoseQueued) {
  post(1, 'a');
  {
    const Guard guard(lock_);
    manager_.run_now(1, [this] { done_ += manager_.is_running(1) ? 'b' : '?'; });
  }
  run_until(2);
  EXPECT_EQ(done(), "ba");
}

TEST_F(Steps, ThoseNotBegunAreDroppedAtTheStop) {
  post(1, 'a');
  manager_.stop();
  post(1, 'b');
  const Guard guard(lock_);
  EXPECT_EQ(manager_.supervise(Clock::now()), kNever);
  EXPECT_EQ(done_, "");
}

}  // namespace
}  // namespace verbshim
