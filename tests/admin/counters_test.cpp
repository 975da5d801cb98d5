#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <algorithm>
#include <thread>

#include "common/descriptor.h"
#include "common/settings/plugin_settings.h"
#include "tools/counter_reader.h"

namespace verbshim::tools {
namespace {

static_assert(sizeof(CounterTable) == 540736 && sizeof(CounterFile) == 786560 &&
                  CounterFile::kVersion == 2,
              "A new layout needs a new version.");

constexpr uint64_t kAbsent = UINT64_MAX;

uint64_t shown(const std::string& device, Counter Counters::*member, int pid = getpid()) {
  for (const DeviceCounters& each : read_counters(pid).devices) {
    for (size_t i = 0; each.device == device && i < each.values.size(); ++i) {
      if (kCounterFields[i].member == member) return each.values[i].value_or(kAbsent);
    }
  }
  return kAbsent;
}

bool holds_in_child(bool (*body)()) {
  const pid_t child = fork();
  if (child == 0) _exit(body() ? 0 : 1);
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

TEST(Counters, TotalsOutliveTheirEngineAndLevelsDoNot) {
  const std::array engines{&acquire_counters("a"), &acquire_counters("a"), &acquire_counters("b")};
  for (const auto& field : kCounterFields) {
    for (size_t i = 0; i < engines.size(); ++i) (engines[i]->*field.member).set(1 << i);
    EXPECT_EQ(shown("a", field.member), 3U);
  }
  release_counters(*engines[0]);
  Counters& reused = acquire_counters("b");
  for (const auto& field : kCounterFields) {
    const std::array levels{&Counters::pinned_bytes, &Counters::connections, &Counters::members,
                            &Counters::staged_depth, &Counters::rationed_members};
    const bool is_level = std::ranges::find(levels, field.member) != levels.end();
    EXPECT_EQ(shown("a", field.member), is_level ? 2U : 3U) << field.name;
    EXPECT_EQ(shown("b", field.member), 4U) << field.name;
  }
  for (Counters* engine : {engines[1], engines[2], &reused}) release_counters(*engine);
}

TEST(Counters, AReaderNeverSeesATotalFall) {
  const auto churn = [] {
    for (int i = 0; i < 500; ++i) {
      Counters& counters = acquire_counters("churn");
      counters.messages_sent.add();
      release_counters(counters);
    }
  };
  churn();
  std::thread one(churn);
  std::thread other(churn);
  uint64_t last = 0;
  for (int i = 0; i < 20; ++i) {
    const uint64_t now = shown("churn", &Counters::messages_sent);
    EXPECT_GE(now, std::exchange(last, now));
  }
  one.join();
  other.join();
  EXPECT_EQ(shown("churn", &Counters::messages_sent), 1500U);
}

TEST(Counters, EnginesPastTheLimitWorkAndAreCountedAtRelease) {
  std::vector<Counters*> engines(CounterFile::kEngines + 2);
  for (Counters*& engine : engines) (engine = &acquire_counters("many"))->resends.add();
  EXPECT_EQ(read_counters(getpid()).unlisted, 2U);
  for (Counters* engine : engines) release_counters(*engine);
  EXPECT_EQ(read_counters(getpid()).unlisted, 0U);
  EXPECT_EQ(shown("many", &Counters::resends), engines.size());
}

TEST(Counters, AForkedChildHasItsOwn) {
  static Counters& inherited = acquire_counters("parent");
  inherited.connections.set(5);
  EXPECT_TRUE(holds_in_child([] {
    const bool started_empty = read_counters(getpid()).devices.empty();
    acquire_counters("child").connections.set(7);
    inherited.connections.add();
    release_counters(inherited);
    return started_empty && shown("child", &Counters::connections) == 7 &&
           shown("parent", &Counters::connections) == kAbsent;
  }));
  EXPECT_EQ(shown("parent", &Counters::connections), 5U);
  EXPECT_EQ(shown("child", &Counters::connections), kAbsent);
  release_counters(inherited);
}

TEST(Counters, WorkUnseenIfTheFileCannotBeMade) {
  EXPECT_TRUE(holds_in_child([] {
    const rlimit small{.rlim_cur = 4096, .rlim_max = 4096};
    setrlimit(RLIMIT_FSIZE, &small);
    Counters& counters = acquire_counters("hidden");
    counters.resends.add();
    const bool counted = counters.resends.get() == 1;
    release_counters(counters);
    return counted && read_counters(getpid()).devices.empty();
  }));
}

TEST(Counters, TheFileDoesNotStandInForAClosedStream) {
  EXPECT_TRUE(holds_in_child([] {
    close(STDOUT_FILENO);
    acquire_counters("quiet").resends.add();
    return fcntl(STDOUT_FILENO, F_GETFD) < 0 && shown("quiet", &Counters::resends) == 1;
  }));
}

std::vector<std::string> path_devices(const std::string& device) {
  std::vector<std::string> names;
  for (const DeviceCounters& each : read_counters(getpid()).devices) {
    for (size_t i = 0; each.device == device && i < each.paths.size(); ++i) {
      names.push_back(each.paths[i].device);
    }
  }
  return names;
}

TEST(Counters, PathsAreReplacedForEachOwnerAndEndWithIt) {
  using Names = std::vector<std::string>;
  Counters& one = acquire_counters("paths");
  Counters& other = acquire_counters("paths");
  publish_paths(one, std::array{PeerPath{{}, {}, "a"}, PeerPath{{}, {}, "b"}});
  publish_paths(other, std::array{PeerPath{{}, {}, "c"}});
  publish_paths(one, std::array{PeerPath{{}, {}, "d"}});
  EXPECT_EQ(path_devices("paths"), (Names{"c", "d"}));

  publish_paths(one, std::vector<PeerPath>(PathTable::kPaths + 5));
  EXPECT_EQ(path_devices("paths").size(), PathTable::kPaths);
  EXPECT_EQ(read_counters(getpid()).unlisted_paths, 6U);
  release_counters(one);
  EXPECT_EQ(path_devices("paths"), Names{"c"});
  EXPECT_EQ(read_counters(getpid()).unlisted_paths, 0U);
  release_counters(other);
}

TEST(Counters, SettingsAreThoseOfEachDevicesLastOpening) {
  EXPECT_TRUE(holds_in_child([] {
    const auto entry = [](const LoadedSettings& loaded, const char* key) {
      return *std::ranges::find(loaded.settings, key, &LoadedSettings::Entry::key);
    };
    setenv("VERBSHIM_CONFIG", "/dev/null", 1);
    setenv("VERBSHIM_POOL_SIZE", "5", 1);
    load_options("one");
    load_options("other");
    setenv("VERBSHIM_POOL_SIZE", "few", 1);
    load_options("other");
    const ProcessCounters process = read_counters(getpid());
    const LoadedSettings& one = process.settings.at(0);
    const LoadedSettings& other = process.settings.at(1);
    using Entry = LoadedSettings::Entry;
    return process.settings.size() == 2 && process.devices.empty() && one.device == "one" &&
           one.file == "/dev/null" && one.problems.empty() && other.problems.size() == 1 &&
           entry(one, "pool_size") == Entry{"pool_size", "5", "VERBSHIM_POOL_SIZE"} &&
           entry(other, "pool_size") == Entry{"pool_size", "64", "default"};
  }));
}

TEST(Counters, SettingsPastTheLimitAreCounted) {
  EXPECT_TRUE(holds_in_child([] {
    for (const char* device : {"a", "b", "c"}) {
      publish_settings({device, std::string(60'000, 'f'), {}, {}});
    }
    const ProcessCounters process = read_counters(getpid());
    return process.settings.size() == 2 && process.unlisted_settings == 1;
  }));
}

// Reads this process while it holds a file of the right name, filled with one byte after its
// header.
ProcessCounters read_forgery(size_t size, int seals, uint32_t version) {
  const Descriptor file(memfd_create(kCounterFileName, MFD_ALLOW_SEALING));
  const std::string filling(size, '\x41');
  EXPECT_EQ(write(file.get(), filling.data(), size), static_cast<ssize_t>(size));
  EXPECT_EQ(pwrite(file.get(), &CounterFile::kMagic, 8, offsetof(CounterTable, magic)), 8);
  EXPECT_EQ(pwrite(file.get(), &version, 4, offsetof(CounterTable, version)), 4);
  EXPECT_EQ(fcntl(file.get(), F_ADD_SEALS, seals), 0);
  return read_counters(getpid());
}

TEST(Counters, TheReaderDistrustsWhatItMaps) {
  EXPECT_TRUE(read_forgery(4096, F_SEAL_SHRINK, CounterFile::kVersion).has_foreign_file);
  EXPECT_TRUE(read_forgery(sizeof(CounterFile), 0, CounterFile::kVersion).has_foreign_file);
  EXPECT_TRUE(read_forgery(sizeof(CounterFile), F_SEAL_SHRINK, 999).has_foreign_file);
  EXPECT_TRUE(read_forgery(sizeof(CounterTable), F_SEAL_SHRINK, 2).has_foreign_file);
  EXPECT_TRUE(read_forgery(sizeof(CounterTable), F_SEAL_SHRINK, 1).has_older_plugin);
  // Names have no end, owners are out of range, and the generation is odd for ever.
  const ProcessCounters read =
      read_forgery(sizeof(CounterFile), F_SEAL_SHRINK, CounterFile::kVersion);
  EXPECT_FALSE(read.has_foreign_file);
  const auto is_forged = [](const auto& each) { return each.device == std::string(64, 'A'); };
  EXPECT_EQ(std::count_if(read.devices.begin(), read.devices.end(), is_forged), 64);
}

}  // namespace
}  // namespace verbshim::tools
