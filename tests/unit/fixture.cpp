#include "tests/unit/fixture.h"

#include <dlfcn.h>
#include <sys/resource.h>

#include <filesystem>
#include <system_error>

namespace sim {

void PrintTo(const Usage& usage, std::ostream* out) {
  *out << usage.pds << " PDs, " << usage.mrs << " MRs, " << usage.ahs << " AHs, " << usage.channels
       << " channels, " << usage.cqs << " CQs, " << usage.qps << " QPs, " << usage.srqs << " SRQs, "
       << usage.cm_ids << " CM ids, " << usage.pinned_bytes << " bytes pinned, " << usage.abandoned
       << " abandoned";
}

void PrintTo(const Personality& personality, std::ostream* out) { *out << personality.name; }

}  // namespace sim

namespace verbshim::test {
namespace {

using std::filesystem::directory_iterator;

size_t open_descriptors() {
  return std::distance(directory_iterator("/proc/self/fd"), directory_iterator());
}

}  // namespace

void PluginTest::SetUp() {
  sim::reset();
  // The plugin keeps the file that publishes its counters from their first use on.
  [[maybe_unused]] static const bool warm = (SrqRig().connect(), true);
  descriptors_ = open_descriptors();
}

void PluginTest::TearDown() { expect_nothing_left(); }

void PluginTest::expect_nothing_left() const {
  EXPECT_EQ(sim::usage(), sim::Usage{});
  EXPECT_EQ(sim::totals().cq_overflows, 0);
  sim::reset();
  EXPECT_EQ(open_descriptors(), descriptors_);
  // A thread that has been joined stays listed for a moment.
  for (Deadline deadline; !plugin_threads().empty();) deadline.pause("the plugin's thread to end");
}

void PersonalityTest::SetUp() {
  PluginTest::SetUp();
  sim::reset(2, GetParam());
}

bool is_in_the_device(const void* code) {
  Dl_info found{};
  Dl_info device{};
  dladdr(code, &found);
  dladdr(reinterpret_cast<void*>(sim::totals), &device);
  return found.dli_fbase == device.dli_fbase;
}

std::string log_of(const std::function<void()>& action) {
  testing::internal::CaptureStderr();
  try {
    action();
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
  return testing::internal::GetCapturedStderr();
}

int error_of(const std::function<void()>& action) {
  try {
    action();
    return 0;
  } catch (const std::system_error& error) {
    return error.code().value();
  }
}

static bool is_instrumented() { return getenv("TEST_INSTRUMENTED") != nullptr; }

int scaled(int full) { return is_instrumented() ? (full + 9) / 10 : full; }

std::string stretched(int seconds) {
  return std::to_string(is_instrumented() ? 4 * seconds : seconds) + "s";
}

}  // namespace verbshim::test

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  setenv("VERBSHIM_CONFIG", "/dev/null", 1);
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  // The plugin's depths follow this limit, which differs between machines.
  rlimit locked{};
  getrlimit(RLIMIT_MEMLOCK, &locked);
  locked.rlim_cur = std::min<rlim_t>(locked.rlim_cur, 8 << 20);
  setrlimit(RLIMIT_MEMLOCK, &locked);
  if (dlopen(PLUGIN_PATH, RTLD_NOW) == nullptr) {
    std::fprintf(stderr, "%s\n", dlerror());
    return 1;
  }
  return RUN_ALL_TESTS();
}
