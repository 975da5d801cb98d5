#include "common/lock.h"

#include <gtest/gtest.h>

#include <thread>
#include <vector>

namespace verbshim {
namespace {

TEST(Lock, ExcludesThreadsThatSleepWhileTheyHoldIt) {
  constexpr int kThreads = 6;
  constexpr int kTurns = 3000;
  Lock lock;
  int count = 0;
  {
    std::vector<std::jthread> threads;
    while (threads.size() < kThreads) {
      threads.emplace_back([&] {
        for (int turn = 0; turn < kTurns; ++turn) {
          const Guard guard(lock);
          const int before = count;
          if (turn % 64 == 0) std::this_thread::sleep_for(std::chrono::microseconds(20));
          count = before + 1;
        }
      });
    }
  }
  EXPECT_EQ(count, kThreads * kTurns);
}

// On one CPU the waiter runs only while the holder sleeps, and so never finds the lock free.
TEST(Lock, GoesToAWaiterThatItsHolderKeepsBeatingToIt) {
  std::jthread([] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
    Lock lock;
    bool has_had_it = false;
    lock.lock();
    const std::jthread waiter([&] {
      const sched_param none{};
      sched_setscheduler(0, SCHED_BATCH, &none);  // So that its waking preempts nobody.
      const Guard guard(lock);
      has_had_it = true;
    });
    for (int turns = 0; !has_had_it && turns < 200; ++turns) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      const Unlocked unlocked(lock);
    }
    EXPECT_TRUE(has_had_it);
    lock.unlock();
  });
}

}  // namespace
}  // namespace verbshim
