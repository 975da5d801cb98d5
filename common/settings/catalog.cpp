#include "common/settings/catalog.h"

#include <boost/algorithm/string/case_conv.hpp>
#include <type_traits>

#include "common/settings/values.h"

namespace verbshim::settings {
namespace {

template <auto field>
using TypeOf = std::remove_reference_t<decltype(std::declval<Values&>().*field)>;

// `names` are in the order of the enumerators.
template <auto field, const auto& names>
constexpr Codec kChoice{
    .parse =
        [](std::string_view text, Values& values) {
          const auto* name = std::find(names.begin(), names.end(), text);
          if (name != names.end()) values.*field = static_cast<TypeOf<field>>(name - names.begin());
          return name != names.end();
        },
    .format =
        [](const Values& values) { return std::string(names[static_cast<size_t>(values.*field)]); },
    .choices = [] { return list_of(names); }};

uint64_t plain(uint64_t number) { return number; }
uint64_t plain(std::chrono::milliseconds time) { return time.count(); }

std::string describe_range(const Scale& scale, uint64_t least, uint64_t most) {
  return std::string(scale.noun) + " from " + format_number(least, scale) + " to " +
         format_number(most, scale).append(scale.hint);
}

template <auto field, const Scale& scale, uint64_t least, uint64_t most>
bool parse_in_range(std::string_view text, Values& values) {
  const auto number = parse_number(text, scale);
  if (!number || std::clamp(*number, least, most) != *number) return false;
  values.*field = static_cast<TypeOf<field>>(*number);
  return true;
}

template <auto field, const Scale& scale, uint64_t least, uint64_t most>
constexpr Codec kNumber{
    .parse = parse_in_range<field, scale, least, most>,
    .format = [](const Values& values) { return format_number(plain(values.*field), scale); },
    .choices = [] { return describe_range(scale, least, most); }};

// For an optional field, which is empty for auto.
template <auto field, const Scale& scale, uint64_t least, uint64_t most>
constexpr Codec kNumberOrAuto{
    .parse =
        [](std::string_view text, Values& values) {
          if (text == "auto") (values.*field).reset();
          return text == "auto" || parse_in_range<field, scale, least, most>(text, values);
        },
    .format =
        [](const Values& values) {
          const auto& number = values.*field;
          return number ? format_number(*number, scale) : "auto";
        },
    .choices = [] { return "auto, or " + describe_range(scale, least, most); }};

template <auto field, auto parser, auto formatter, const std::string_view& description>
constexpr Codec kCompound{.parse =
                              [](std::string_view text, Values& values) {
                                const auto parsed = parser(text);
                                if (parsed) values.*field = *parsed;
                                return parsed.has_value();
                              },
                          .format = [](const Values& values) { return formatter(values.*field); },
                          .choices = [] { return std::string(description); }};

constexpr Codec keeping_case(Codec codec) {
  codec.keeps_case = true;
  return codec;
}

constexpr std::array<std::string_view, 3> kEmulations{"auto", "always", "off"};
constexpr std::array<std::string_view, 3> kRdModes{"off", "prefer", "require"};
constexpr std::array<std::string_view, 2> kOrders{"ordered", "per_peer"};
constexpr std::array<std::string_view, 2> kDepths{"adaptive", "full"};
constexpr std::array<std::string_view, 4> kLevels{"error", "warn", "info", "debug"};
constexpr std::array<std::string_view, 2> kLogTargets{"stderr", "syslog"};
constexpr std::string_view kPlacements = "auto, inherit, or CPU numbers up to 1023 such as 0-3,8";
constexpr std::string_view kPorts = "FIRST-LAST, two ports from 1 to 65535";
constexpr std::string_view kSubnets = "any, none, or subnets such as 192.0.2.0/24, 2001:db8::/32";
constexpr std::string_view kDevices = "none, or up to 3 device names such as mlx5_1, mlx5_2";

constexpr uint64_t kGibibyte = uint64_t{1} << 30;
constexpr uint64_t kMinute = 60'000;

constexpr auto kCatalog = std::to_array<Setting>({
    {"srq",
     "Emulate shared receive queues: where the device has none, always, or never. On iWARP, auto "
     "reports max_srq as 0, so that only programs that need an SRQ make one. With rd on, auto also "
     "replaces the device's own, which reliable datagrams cannot use.",
     kChoice<&Values::srq, kEmulations>},
    {"xrc", "Emulate XRC: on RoCE devices that have none, always, or never.",
     kChoice<&Values::xrc, kEmulations>},
    {"rd",
     "Make UD queue pairs reliable. To a peer without reliable datagrams, prefer sends plain UD "
     "and require gives an error completion.",
     kChoice<&Values::rd, kRdModes>},
    {"cq_ex",
     "Emulate ibv_create_cq_ex and ibv_start_poll: where the device refuses, always, or never.",
     kChoice<&Values::cq_ex, kEmulations>},
    {"qp_ex",
     "Emulate ibv_qp_ex and the ibv_wr_ calls: where the device has none, always, or never.",
     kChoice<&Values::qp_ex, kEmulations>},
    {"cq_resize", "Emulate ibv_resize_cq: where the device refuses, always, or never.",
     kChoice<&Values::cq_resize, kEmulations>},
    {"inline_data",
     "Emulate IBV_SEND_INLINE: where the device refuses or ignores it, always, or never.",
     kChoice<&Values::inline_data, kEmulations>},
    {"query_qp", "Emulate ibv_query_qp: where the device refuses, always, or never.",
     kChoice<&Values::query_qp, kEmulations>},
    {"log",
     "The least important kind of message that is written. Messages that keep coming are counted"
     " instead, except with debug.",
     kChoice<&Values::log, kLevels>},
    {"log_to",
     "Where messages go. In syslog they have the tag verbshim, the process id and the facility "
     "user. One that /dev/log does not take at once goes to standard error.",
     kChoice<&Values::log_to, kLogTargets>},
    {"thread_cpus",
     "Where the background threads run. With inherit, that is on the CPUs of the thread that "
     "starts them. So it is with auto, unless that is a single CPU: then auto prefers the CPUs "
     "of the program's other threads, but for those of pinned threads that are running.",
     kCompound<&Values::thread_cpus, parse_placement, format_placement, kPlacements>},
    {"srq_min_buffer",
     "Staged buffers are at least this large. Raise it to the largest message for a program that "
     "streams into much larger buffers than it posted when its connections were made.",
     kNumber<&Values::srq_min_buffer, kBytes, 1, kGibibyte>},
    {"srq_budget",
     "Pinned staging memory for the whole process. Connections are staged as deeply as their SRQ "
     "while that is cheap, and rationed past it. auto scales with the machine. A quarter of the "
     "locked-memory limit caps it. Each connection gets one buffer even past it.",
     kNumberOrAuto<&Values::srq_budget, kBytes, 0, 1024 * kGibibyte>},
    {"srq_depth",
     "With full, every connection has as many staged buffers as its SRQ holds, or the call fails. "
     "With adaptive, that is so while memory allows, and first for peers with a finite rnr_retry. "
     "On iWARP it is always full.",
     kChoice<&Values::srq_depth, kDepths>},
    {"srq_full_budget",
     "Pinned staging memory per SRQ for connections that need full depth. On iWARP, or with "
     "srq_depth full, a call that would need more fails with ENOMEM.",
     kNumber<&Values::srq_full_budget, kBytes, 0, 1024 * kGibibyte>},
    {"srq_lend",
     "Receive straight into the program's buffers, with no copy. auto lends only memory that the "
     "CPU cannot reach, in a way that keeps the order. always lends it and large buffers to each "
     "connection, and can stall a program that posts only as many as it expects to fill.",
     kChoice<&Values::srq_lend, kEmulations>},
    {"srq_lend_min", "The smallest buffer that is lent when srq_lend is always.",
     kNumber<&Values::srq_lend_min, kBytes, 1, kGibibyte>},
    {"pool_size",
     "The most RC connections that one process holds on a device for reliable datagrams and XRC, "
     "incoming and outgoing together.",
     kNumber<&Values::pool_size, kCount, 1, 4096>},
    {"pool_ports", "The RDMA CM ports on which the pool listens. All peers need the same range.",
     kCompound<&Values::pool_ports, parse_ports, format_ports, kPorts>},
    {"pool_allow", "The addresses that may connect to the pool.",
     kCompound<&Values::pool_allow, parse_subnets, format_subnets, kSubnets>, "none"},
    {"pool_standby",
     "Other local devices, in order of preference, to which reliable datagrams and XRC move when "
     "the path through the program's own device fails. That device is skipped if it is listed.",
     keeping_case(kCompound<&Values::pool_standby, parse_devices, format_devices, kDevices>)},
    {"pool_idle", "A pool connection that carries nothing for this long is released.",
     kNumber<&Values::pool_idle, kMilliseconds, 1, 1440 * kMinute>},
    {"rd_timeout", "How long a peer may stay out of reach before messages to it complete in error.",
     kNumber<&Values::rd_timeout, kMilliseconds, 1, 10 * kMinute>},
    {"rd_linger",
     "How long destroying a queue pair, or exiting, waits for the messages and acknowledgements "
     "that are still owed.",
     kNumber<&Values::rd_linger, kMilliseconds, 0, 10 * kMinute>},
    {"rd_completions",
     "With ordered, a queue pair's sends complete in posting order. With per_peer that holds only "
     "among the sends to one peer, so a peer that takes nothing holds up no other.",
     kChoice<&Values::rd_completions, kOrders>},
});

}  // namespace

std::span<const Setting> catalog() { return kCatalog; }

const Setting* find_setting(std::string_view key) {
  std::string wanted = lower_case(key);
  std::replace(wanted.begin(), wanted.end(), '-', '_');
  for (const Setting& setting : kCatalog) {
    if (setting.key == wanted) return &setting;
  }
  return nullptr;
}

std::string variable_of(const Setting& setting) {
  return "VERBSHIM_" + boost::to_upper_copy(std::string(setting.key), std::locale::classic());
}

bool assign(const Setting& setting, std::string_view text, Values& values) {
  text = trim(text);
  if (text.size() >= 2 && text.front() == text.back() && (text[0] == '"' || text[0] == '\'')) {
    text = trim(text.substr(1, text.size() - 2));
  }
  return setting.codec.parse(setting.codec.keeps_case ? std::string(text) : lower_case(text),
                             values);
}

}  // namespace verbshim::settings
