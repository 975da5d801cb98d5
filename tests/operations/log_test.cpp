#include <gtest/gtest.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <thread>

#include "common/descriptor.h"
#include "common/log_limiter.h"
#include "common/log_output.h"
#include "common/settings/plugin_settings.h"
#include "common/settings/values.h"

namespace verbshim {
namespace {

using Lines = std::vector<std::string>;

class Log : public testing::Test {
 protected:
  void SetUp() override {
    set_log_level(LogLevel::warn);
    restart_log();
  }
  void TearDown() override { SetUp(); }

  static Lines lines_of(const std::function<void()>& action) {
    testing::internal::CaptureStderr();
    action();
    const std::string text = testing::internal::GetCapturedStderr();
    const auto lines = settings::split(text, "\n");
    return {lines.begin(), lines.end()};
  }

  static void complain(int times) {
    for (int i = 1; i <= times; ++i) log(LogLevel::warn, "peer %d is gone", i);
  }
};

TEST_F(Log, RepeatsAreCountedAndHideNoOtherLine) {
  const Lines lines = lines_of([] {
    complain(1000);
    log(LogLevel::warn, "something else");
    restart_log();
    complain(1);
  });
  ASSERT_EQ(lines.size(), 13U);
  EXPECT_EQ(lines[8], "verbshim: warning: peer 9 is gone");
  EXPECT_EQ(lines[9], "verbshim: warning: peer 10 is gone (more like it will be counted)");
  EXPECT_EQ(lines[10], "verbshim: warning: something else");
  EXPECT_EQ(lines[11], "verbshim: warning: peer 1000 is gone (the last of 990 that were counted)");
  EXPECT_EQ(lines[12], "verbshim: warning: peer 1 is gone");
}

TEST_F(Log, ALaterLineCarriesTheCount) {
  set_log_level(LogLevel::info);
  const auto tell = [] { log(LogLevel::info, "news"); };
  const Lines lines = lines_of([&] {
    for (int i = 0; i < 1000; ++i) tell();
    std::this_thread::sleep_for(1s);
    tell();
  });
  // A slow machine lets more lines through, so only the sum is fixed.
  size_t total = lines.size();
  for (const std::string& line : lines) {
    if (const size_t at = line.find("(and "); at != line.npos)
      total += std::stoul(line.substr(at + 5));
  }
  EXPECT_EQ(total, 1001U);
  EXPECT_LT(lines.size(), 200U);
}

TEST_F(Log, ThreadsLoseNoCount) {
  const Lines lines = lines_of([] {
    std::thread other(complain, 500);
    complain(500);
    other.join();
    restart_log();
  });
  ASSERT_EQ(lines.size(), 11U);
  EXPECT_TRUE(lines.back().ends_with("(the last of 990 that were counted)")) << lines.back();
}

TEST_F(Log, DebugShowsEveryLine) {
  set_log_level(LogLevel::debug);
  EXPECT_EQ(lines_of([] { complain(200); }).size(), 200U);
}

TEST_F(Log, OnlyAChangeOfSettingsEndsTheCounting) {
  setenv("VERBSHIM_CONFIG", "/dev/null", 1);
  const auto open_and_fail = [] {
    for (int i = 0; i < 100; ++i) {
      load_options("reopened");
      complain(1);
    }
  };
  EXPECT_EQ(lines_of(open_and_fail).size(), 10U);
  setenv("VERBSHIM_SRQ_BUDGET", "1G", 1);
  EXPECT_EQ(lines_of(open_and_fail).size(), 11U);
  unsetenv("VERBSHIM_SRQ_BUDGET");
}

TEST_F(Log, TextCannotForgeALine) {
  EXPECT_EQ(lines_of([] { log(LogLevel::error, "%s", "a\nb\x1b[2J\xc2\x9b"); }),
            Lines{"verbshim: error: a?b?[2J??"});
}

TEST(LogLimiter, RefillsByOneInEachIntervalUpToTheBurst) {
  LogLimiter limiter;
  const auto admitted_at = [&](Clock::duration time) {
    int count = 0;
    while (limiter.admit({.burst = 3, .interval = 10s}, Time(time))) ++count;
    return count;
  };
  EXPECT_EQ(admitted_at(1s), 3);
  EXPECT_EQ(admitted_at(10s), 0);
  EXPECT_EQ(admitted_at(11s), 1);
  EXPECT_EQ(admitted_at(31s), 2);
  EXPECT_EQ(admitted_at(1h), 3);
}

TEST(Syslog, ALineHasItsPriorityAndProcessAndNeverWaits) {
  const std::string path = testing::TempDir() + "syslog-" + std::to_string(getpid());
  EXPECT_FALSE(send_to_syslog(path.c_str(), LogLevel::error, "nobody listens"));
  const Descriptor listener(socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0));
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  ASSERT_EQ(bind(listener.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)), 0);
  const ScopeExit remove_socket([&] { unlink(path.c_str()); });

  ASSERT_TRUE(send_to_syslog(path.c_str(), LogLevel::warn, "a\nb"));
  std::array<char, 256> line{};
  ASSERT_GT(recv(listener.get(), line.data(), line.size() - 1, 0), 0);
  EXPECT_EQ(line.data(), "<12>verbshim[" + std::to_string(getpid()) +
                             "]: " + program_invocation_short_name + ": warning: a?b");
  // Nothing reads the socket now, so this ends only if a full one is not waited for.
  while (send_to_syslog(path.c_str(), LogLevel::info, "more")) {
  }
}

}  // namespace
}  // namespace verbshim
