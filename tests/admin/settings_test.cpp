#include <gtest/gtest.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <random>
#include <sstream>

#include "common/settings/plugin_settings.h"
#include "common/settings/resolve.h"
#include "common/settings/values.h"

namespace verbshim::settings {
namespace {

using namespace std::chrono_literals;

testing::AssertionResult contains(const std::string& text, const std::string& part) {
  if (text.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "'" << part << "' is not in '" << text << "'";
}

std::string all_values(const Values& values) {
  std::string text;
  for (const Setting& setting : catalog()) text += setting.codec.format(values) + "\n";
  return text;
}

// The value as it is printed after being read, or "refused".
std::string reread(const char* key, const char* text) {
  Values values;
  const Setting& setting = *find_setting(key);
  return assign(setting, text, values) ? setting.codec.format(values) : "refused";
}

class Settings : public testing::Test {
 protected:
  void SetUp() override {
    for (const Setting& setting : catalog()) unsetenv(variable_of(setting).c_str());
    setenv(kFileVariable, path.c_str(), 1);
  }
  void TearDown() override { unlink(path.c_str()); }

  Resolved read(const std::string& text, const char* program = "app", const char* device = "dev0") {
    std::ofstream(path) << text;
    return resolve(program, device);
  }

  std::string only_problem(const std::string& text) {
    const Resolved resolved = read(text);
    EXPECT_EQ(resolved.problems.size(), 1U) << text;
    return resolved.problems.empty() ? "" : resolved.problems[0].message;
  }

  const std::string path = testing::TempDir() + "settings-" + std::to_string(getpid()) + ".conf";
};

TEST_F(Settings, ThreeSwitchesTurnEverythingOff) {
  EXPECT_FALSE(read("srq=off\nxrc=off\n").values.any_is(Emulation::automatic));
  EXPECT_EQ(read("srq=off\nxrc=off\nqp_ex=auto\n").values.qp_ex, Emulation::automatic);
  EXPECT_EQ(read("srq=off\n").values.qp_ex, Emulation::automatic);
}

TEST_F(Settings, EveryOptionHasItsKey) {
  const Resolved resolved = read(
      "srq=always\nxrc=off\nrd=prefer\nsrq_min_buffer=1M\nsrq_budget=2G\nsrq_depth=full\n"
      "srq_full_budget=3K\nsrq_lend=off\nsrq_lend_min=5\npool_size=7\npool_ports=10-20\n"
      "pool_allow=10.0.0.0/8\npool_idle=2min\nrd_timeout=3s\nrd_linger=4ms\nlog=debug\n"
      "cq_ex=off\nqp_ex=always\ncq_resize=off\ninline_data=always\nquery_qp=off\nrd_completions="
      "per_peer\npool_standby=Rxe1,rxe2\nlog_to=syslog\nthread_cpus=1,3");
  // A new field of Options stops this from compiling until it has a setting and a line here.
  const auto& [srq, xrc, rd, cq_ex, qp_ex, cq_resize, inline_data, query_qp, min_buffer, budget,
               depth, full_budget, lend, lend_min, pool_size, ports, allow, standby, idle, timeout,
               linger, completions] = static_cast<const Options&>(resolved.values);
  EXPECT_TRUE(srq == Emulation::always && xrc == Emulation::off && rd == RdMode::prefer);
  EXPECT_TRUE(cq_ex == Emulation::off && qp_ex == Emulation::always && cq_resize == Emulation::off);
  EXPECT_TRUE(inline_data == Emulation::always && query_qp == Emulation::off);
  EXPECT_TRUE(min_buffer == 1048576 && budget == 2147483648 && full_budget == 3072);
  EXPECT_TRUE(depth == SrqDepth::full && lend == Emulation::off && lend_min == 5);
  EXPECT_TRUE(pool_size == 7 && ports.first == 10 && ports.last == 20);
  EXPECT_TRUE(idle == 120s && timeout == 3s && linger == 4ms &&
              completions == RdCompletions::per_peer);
  EXPECT_EQ(standby, (std::vector<std::string>{"Rxe1", "rxe2"}));
  EXPECT_TRUE(resolved.values.log == LogLevel::debug &&
              resolved.values.log_to == LogTarget::syslog);
  EXPECT_EQ(resolved.values.thread_cpus.cpus, CpuSet(0b1010));
  const std::array<uint8_t, 16> mapped{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 10};
  EXPECT_TRUE(allow.size() == 1 && allow[0].address == mapped && allow[0].bits == 104);
}

TEST_F(Settings, ValuesAreReadExactlyOrRefused) {
  const auto cases = std::to_array<std::array<const char*, 3>>({
      {"srq_budget", "2048 kib", "2M"},
      {"srq_budget", "Auto", "auto"},
      {"srq_budget", "0", "0"},
      {"srq_full_budget", "auto", "refused"},
      {"srq_budget", "1025", "1025"},
      {"srq_budget", "1025G", "refused"},
      {"srq_budget", "1.5G", "refused"},
      {"srq_budget", "1,024", "refused"},
      {"srq_budget", "-1", "refused"},
      {"srq_budget", "0x10", "refused"},
      {"srq_budget", "17179869184G", "refused"},  // 2^64.
      {"srq_budget", "18446744073709551616", "refused"},
      {"pool_size", "010", "10"},
      {"pool_size", "4096", "4096"},
      {"pool_size", "4097", "refused"},
      {"pool_size", "0", "refused"},
      {"pool_size", "1K", "refused"},
      {"rd_timeout", "600000ms", "10min"},
      {"rd_timeout", "601s", "refused"},
      {"rd_timeout", "30", "refused"},
      {"rd_timeout", "0", "refused"},
      {"rd_linger", "0", "0"},
      {"rd", "", "refused"},
      {"rd", "require prefer", "refused"},
      {"pool_ports", "100 - 65535", "100-65535"},
      {"pool_ports", "100-65536", "refused"},
      {"pool_ports", "200-100", "refused"},
      {"pool_ports", "0-100", "refused"},
      {"pool_allow", "10.1.2.3/15 192.0.2.7,2001:DB8::1/32",
       "10.0.0.0/15, 192.0.2.7/32, 2001:db8::/32"},
      {"pool_allow", "0.0.0.0/0, ::/0", "0.0.0.0/0, ::/0"},
      {"pool_allow", "10.0.0.0/33", "refused"},
      {"pool_allow", "10.0.0/8", "refused"},
      {"pool_allow", "10.0.0.0/", "refused"},
      {"pool_allow", ",", "refused"},
      {"pool_standby", "NONE", "none"},
      {"pool_standby", "rocep1s0F1  b,rocep1s0F1, c, b", "rocep1s0F1, b, c"},
      {"pool_standby", R"("a", "b")", "a, b"},
      {"pool_standby", "a, b, c, d", "refused"},
      {"pool_standby", "a, none", "refused"},
      {"pool_standby", "a;b", "refused"},
      {"pool_standby", "/dev/infiniband/uverbs1", "refused"},
      {"pool_standby", "", "refused"},
      {"thread_cpus", "Inherit", "inherit"},
      {"thread_cpus", "8, 0 - 2,3,1023", "0-3,8,1023"},
      {"thread_cpus", "1024", "refused"},
      {"thread_cpus", "3-1", "refused"},
      {"thread_cpus", "1-", "refused"},
      {"thread_cpus", "0x3", "refused"},
      {"thread_cpus", ",", "refused"},
  });
  for (const auto& [key, text, expected] : cases) EXPECT_EQ(reread(key, text), expected) << text;
}

TEST_F(Settings, FilesAsPeopleTypeThemMeanTheSame) {
  const std::string clean = all_values(read("rd = require\n[device dev0]\npool_size = 8").values);
  ASSERT_NE(clean, all_values({}));
  for (const std::string& text : std::to_array<std::string>({
           "\xEF\xBB\xBF# note\r\nrd = require\r\n\r\n[device dev0]\r\npool_size = 8\r\n",
           "rd =\u00a0require\r[device dev0]\rpool_size = 8\r",
           "[ Global ]\nRD: Require\n[DEVICE \"dev0\"] ; why\nPool-Size=\"8\"",
           "rd = require # why\n\tpool_size = 4 ; why\n  [device:dev0]\n    pool_size = 8\n",
           "rd = require\npool_size = 8\n# " + std::string(197, '-') + " pool_size = 9\n",
       })) {
    const Resolved resolved = read(text);
    EXPECT_EQ(all_values(resolved.values), clean) << text;
    EXPECT_TRUE(resolved.problems.empty()) << text;
  }
}

TEST_F(Settings, TheNarrowerSectionWinsWhereverItStands) {
  const std::string text =
      "[device b* program app]\npool_size = 5\n[program app]\npool_size = 4\n"
      "[device ?1]\npool_size = 3\n[global]\npool_size = 1\npool_size = 2\n";
  EXPECT_EQ(read(text, "other", "a0").values.pool_size, 2U);
  EXPECT_EQ(read(text, "other", "b1").values.pool_size, 3U);
  EXPECT_EQ(read(text, "app", "a1").values.pool_size, 4U);
  EXPECT_EQ(read(text, "app", "b1").values.pool_size, 5U);
  EXPECT_EQ(read("[device *]\npool_size = 1", "", "").values.pool_size, 64U);

  const size_t index = find_setting("pool_size") - catalog().data();
  EXPECT_EQ(read(text, "app", "a1").origins[index], path + ":4");
  setenv("VERBSHIM_POOL_SIZE", "6", 1);
  const Resolved resolved = read(text, "app", "b1");
  EXPECT_EQ(resolved.values.pool_size, 6U);
  EXPECT_EQ(resolved.origins[index], "VERBSHIM_POOL_SIZE");
  EXPECT_EQ(resolved.origins[0], "default");
}

TEST_F(Settings, AMistakeGetsOneMessageWithFileLineAndChoices) {
  EXPECT_EQ(only_problem("\r\n[device other]\r\nrd = on"),
            path + ":3: rd cannot be 'on'; use off, prefer or require; it is ignored");
  EXPECT_TRUE(
      contains(only_problem("\nsqr = off"), ":2: there is no setting 'sqr'; use srq, xrc,"));
  EXPECT_TRUE(contains(only_problem("pool_size = 0"), "from 1 to 4096"));
  EXPECT_TRUE(contains(only_problem("rd = off\n  prefer"), ":2: 'prefer' is not of the form"));
  const Resolved resolved = read("pool_size = 3\npool_size = x\nbroken\nrd = prefer");
  EXPECT_EQ(resolved.problems.size(), 2U);
  EXPECT_TRUE(resolved.values.pool_size == 3 && resolved.values.rd == RdMode::prefer);
}

TEST_F(Settings, AWrongHeadingDoesNotWidenItsSection) {
  for (const std::string& heading : std::to_array<std::string>(
           {"[device dev0", "[dev0]", "[]", "[devcie dev0]", "[device dev0] rd = prefer",
            "[device x device dev0]", "[program /bin/app]",
            "[device dev0" + std::string(38, '*') + "x]"})) {
    const std::string text = heading + "\nrd = require\n[global]\npool_size = 3";
    EXPECT_TRUE(contains(only_problem(text), "its section is ignored"));
    EXPECT_TRUE(read(text).values.rd == RdMode::off && read(text).values.pool_size == 3) << heading;
  }
  EXPECT_EQ(read("[device " + std::string(41, '*') + "0]\npool_size=3").values.pool_size, 3U);
  EXPECT_EQ(read("[device " + std::string(41, '*') + "1]\npool_size=3").values.pool_size, 64U);
}

TEST_F(Settings, ALongLineIsNotCutShort) {
  const std::string longest = "pool_size =" + std::string(kMaxLineLength - 13, ' ') + "12";
  EXPECT_EQ(read(longest).values.pool_size, 12U);
  EXPECT_EQ(read(longest + "3").values.pool_size, 64U);
  EXPECT_TRUE(contains(only_problem(longest + "3"), "at most 190 characters"));
}

TEST_F(Settings, AWrongAllowListAdmitsNobody) {
  for (const std::string& value : {std::string("10.0.0.0/88"), std::string(300, '1')}) {
    EXPECT_EQ(format_subnets(read("pool_allow = " + value).values.pool_allow), "none");
    EXPECT_TRUE(contains(only_problem("pool_allow = " + value), "it is taken as 'none'"));
  }
}

std::string admitted(const Resolved& resolved) {
  return format_subnets(resolved.values.pool_allow);
}

bool says_none(const Resolved& resolved) {
  return std::ranges::any_of(resolved.problems, [](const Problem& problem) {
    return problem.level == LogLevel::error && problem.message.ends_with("is taken as 'none'");
  });
}

TEST_F(Settings, AMistypedRestrictionAdmitsNobody) {
  std::string many_mistakes;
  for (int i = 0; i < 30; ++i) many_mistakes += "rd = perhaps\n";
  for (const std::string& text : std::to_array<std::string>({
           "pool_allow 192.0.2.0/24",
           "pool_allow 2001:db8::/32",
           "pool_allow none",
           "pool_allow",
           "pool_allow == 192.0.2.0/24",
           "pool allow = 192.0.2.0/24",
           "pool_alow = none",
           "Pool_Allwo = my-hosts",
           "allowed_hosts = node1",
           "pool_deny = node1",
           "pool_acl = 192.0.2.0/24",
           "192.0.2.0/24",
           "pool_allow = any\n  192.0.2.7",
           "export VERBSHIM_POOL_ALLOW=none",
           "pool_allow \uff1d 192.0.2.0/24",
           "rd = prefer pool_allow = 192.0.2.0/24",
           "rd = prefer; pool_allow = none",
           "pool_standby = rxe1 pool_allow none",
           "[globl]\npool_allow = 192.0.2.0/24",
           "[globl]\npool_alow 192.0.2.0/24",
           "[global] pool_allow = 192.0.2.0/24",
           "[device dev0\npool_allow = none\n[program app device dev0]\npool_allow = any",
           "[device other]\ndevice dev0]\npool_allow = 192.0.2.0/24",
           "[device other]\n(global)\npool_allow = 192.0.2.0/24",
           "[device dev0]\npool_alow = 192.0.2.0/24",
           std::string("p\0o\0", 4),
           std::string(kMaxFileBytes + 1, '\n'),
           many_mistakes + "pool_alow = none",
       })) {
    const Resolved resolved = read(text);
    EXPECT_EQ(admitted(resolved), "none") << text.substr(0, 80);
    EXPECT_TRUE(says_none(resolved)) << text.substr(0, 80);
  }
  // A file that is absent holds no restriction, but the target of a broken link may have.
  unlink(path.c_str());
  EXPECT_EQ(admitted(resolve("app", "dev0")), "any");
  ASSERT_EQ(symlink("absent.conf", path.c_str()), 0);
  EXPECT_EQ(admitted(resolve("app", "dev0")), "none");
}

TEST_F(Settings, EverySingleSlipInARestrictionAdmitsNoStranger) {
  const std::string clean = "[global]\npool_allow = 192.0.2.0/24\n";
  for (size_t at = 0; at < clean.size(); ++at) {
    std::string swapped = clean;
    if (at != 0) std::swap(swapped[at - 1], swapped[at]);
    for (const std::string& text :
         {swapped, std::string(clean).erase(at, 1), std::string(clean).insert(at, 1, 'x'),
          std::string(clean).insert(at, 1, ' '), std::string(clean).insert(at, 1, '\n')}) {
      EXPECT_NE(admitted(read(text)), "any") << text;
    }
  }
}

TEST_F(Settings, OtherMistakesLeaveThePoolAsItWas) {
  for (const char* text :
       {"pool_sise = 8", "pool_stanby = none", "pool_standby = 192.0.2.1/24", "pool_alow = any",
        "pool_allow ANY", "[globl]\nrd = prefer\npool_allow = any", "# pool_allow 192.0.2.0/24",
        "[device other]\npool_alow = none", "[program allow]\nrd = prefer", "timeout = 1.5",
        "srq_depth = shallow", "device = dev0"}) {
    EXPECT_EQ(admitted(read(text)), "any") << text;
  }
  EXPECT_EQ(admitted(read("pool_alow = none\n[program app]\npool_allow = 10.0.0.0/8")),
            "10.0.0.0/8");
}

TEST_F(Settings, AMistypedVariableAdmitsNobodyAndACorrectOneWins) {
  const auto with = [&](const char* name, const char* value, const char* text) {
    setenv(name, value, 1);
    const Resolved resolved = read(text);
    unsetenv(name);
    return admitted(resolved);
  };
  for (const char* name :
       {"VERBSHIM_POOL_ALOW", "VERBSHIM_ALLOW", "VERBSHIM_SUBNET", "verbshim_pool_allow"}) {
    EXPECT_EQ(with(name, "192.0.2.0/24", "pool_allow = any"), "none") << name;
  }
  EXPECT_EQ(with("VERBSHIM_POOL_ALOW", "any", ""), "any");
  EXPECT_EQ(with("VERBSHIM_SERVER", "192.0.2.1", ""), "any");
  EXPECT_EQ(with("VERBSHIM_HOME", "/home/192.0.2.1/allow", ""), "any");
  EXPECT_EQ(with("VERBSHIM_POOL_ALLOW", "10.0.0.0/8", "[globl]\npool_allow = none"), "10.0.0.0/8");
}

TEST_F(Settings, AFileThatCannotBeUsedIsNamedWithTheCause) {
  std::string largest = "pool_size = 3";
  largest.resize(kMaxFileBytes, '\n');
  EXPECT_EQ(read(largest).values.pool_size, 3U);
  EXPECT_TRUE(contains(only_problem(largest + "\n"), "larger than 64K"));
  EXPECT_TRUE(contains(only_problem(std::string("r\0d\0", 4)), "UTF-16"));
  unlink(path.c_str());
  EXPECT_TRUE(contains(resolve("", "").problems.at(0).message, "No such file"));
  EXPECT_TRUE(resolve("", "").values.pool_allow.empty());
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  EXPECT_TRUE(contains(resolve("", "").problems.at(0).message, "not a regular file"));
  EXPECT_FALSE(resolve("", "").values.pool_allow.empty());
  setenv(kFileVariable, "/dev/null", 1);
  EXPECT_TRUE(resolve("", "").problems.empty());
}

TEST_F(Settings, NoiseGivesFewMessagesAndOnlyValidValues) {
  const auto pieces = std::to_array<std::string>({"\n", "\n", "\r", " ", "=", "=", "[", "]", "#",
                                                  "\"", "device ", "pool_size", "9", "9999", "\xff",
                                                  "\npool_size=", std::string(95, '0')});
  std::mt19937 random(1);
  for (int round = 0; round < 100; ++round) {
    std::string text;
    for (int i = 0; i < 3 * round; ++i) text += pieces[random() % pieces.size()];
    const Resolved resolved = read(text);
    EXPECT_TRUE(resolved.problems.size() <= 22) << text;
    EXPECT_TRUE(resolved.values.pool_size >= 1 && resolved.values.pool_size <= 4096) << text;
  }
}

TEST_F(Settings, ThePluginReadsAfreshAndLogsEachProblemOnce) {
  read("[program " + program_name() + "]\npool_size = 3\nsrq = sometimes");
  setenv("VERBSHIM_RDD", "require", 1);
  setenv("VERBSHIM_POOL_SIZE", "many", 1);
  setenv("VERBSHIM_XRC", "", 1);
  testing::internal::CaptureStderr();
  const uint32_t first = load_options("dev0").pool_size;
  setenv("VERBSHIM_POOL_SIZE", "4", 1);
  const uint32_t second = load_options("dev1").pool_size;
  const std::string log = testing::internal::GetCapturedStderr();
  unsetenv("VERBSHIM_RDD");
  EXPECT_TRUE(first == 3 && second == 4);
  EXPECT_EQ(split(log, "\n").size(), 3U) << log;
  EXPECT_TRUE(contains(log, "verbshim: error: " + path + ":3: srq cannot be"));
  EXPECT_TRUE(contains(log, "verbshim: error: VERBSHIM_POOL_SIZE: pool_size cannot be"));
  EXPECT_TRUE(contains(log, "verbshim: warning: VERBSHIM_RDD: unknown variable"));
}

std::string source_file(const std::string& name) {
  std::ostringstream text;
  text << std::ifstream(SOURCE_FOLDER "/" + name).rdbuf();
  return text.str();
}

// Whatever the line breaks and comment marks.
std::string words_of(const std::string& text) {
  std::string words;
  for (const std::string_view word : split(text, " \n#")) words.append(word).append(" ");
  return words;
}

TEST_F(Settings, TheInstalledFileAndTheManualAgreeWithTheCode) {
  std::string file = "[global] ";
  std::string manual = "with its default. ";
  for (const Setting& setting : catalog()) {
    const std::string line = std::string(setting.key) + " = " + setting.codec.format({});
    const std::string help = std::string(setting.help) + " Use " + setting.codec.choices() + ".";
    file.append(help).append(" ").append(line).append(" ");
    manual.append(".TP .B ").append(line).append(" ").append(help).append(" ");
  }
  const std::string installed = source_file("etc/verbshim.conf");
  const std::string page = words_of(source_file("man/verbshim.conf.5"));
  EXPECT_TRUE(contains(words_of(installed), file + "Sections"));
  EXPECT_TRUE(contains(page, manual + ".SH"));
  EXPECT_TRUE(contains(page, "at most " + std::to_string(kMaxFileBytes) + " bytes"));
  EXPECT_TRUE(contains(page, "at most " + std::to_string(kMaxLineLength) + " characters"));
  EXPECT_TRUE(contains(page, "a heading " + std::to_string(kMaxHeadingLength)));

  std::string uncommented;
  for (const std::string_view line : split(installed, "\n")) {
    const bool is_default = line.size() > 1 && line[0] == '#' && line[1] != ' ';
    uncommented.append(line.substr(is_default ? 1 : 0)).append("\n");
  }
  const Resolved resolved = read(uncommented);
  EXPECT_TRUE(resolved.problems.empty());
  EXPECT_EQ(all_values(resolved.values), all_values({}));
  for (const std::string& origin : resolved.origins) EXPECT_NE(origin, kDefaultOrigin);
}

}  // namespace
}  // namespace verbshim::settings
