#include "tools/hosts/messages.h"

#include "common/settings/values.h"
#include "tools/hosts/control.h"
#include "tools/hosts/json.h"

namespace verbshim::tools {
namespace {

// In the order of Verdict.
constexpr std::array kVerdictNames{"passed",   "failed",           "no_answer",
                                   "no_route", "no_locked_memory", "abandoned"};

std::string one_line(const Json& json) {
  return json.dump(kOneLine, ' ', true, Json::error_handler_t::replace);
}

// Copying a value recurses, so deep nesting could overflow the stack.
Json parse_shallow(const std::string& text) {
  constexpr int kMaxDepth = 8;
  return Json::parse(text, [](int depth, Json::parse_event_t, Json&) {
    if (depth > kMaxDepth) throw not_understood();
    return true;
  });
}

std::string text_or_empty(const Json& json) {
  return json.is_null() ? "" : json.get<std::string>();
}

uint32_t number_up_to(uint32_t most, const Json& json) {
  if (!json.is_number_unsigned() || json.get<uint64_t>() > most) throw not_understood();
  return json.get<uint32_t>();
}

Address unicast_address(const Json& json) {
  const Address address = Address::parse(json).value();
  constexpr uint8_t kFirstIpv4Multicast = 224;
  const bool is_group = address.is_ipv4() ? address.bytes.s6_addr[12] >= kFirstIpv4Multicast
                                          : IN6_IS_ADDR_MULTICAST(&address.bytes);
  if (is_group) throw not_understood();
  return address;
}

ibv_mtu mtu_of(const Json& json) {
  for (const ibv_mtu mtu : {IBV_MTU_256, IBV_MTU_512, IBV_MTU_1024, IBV_MTU_2048, IBV_MTU_4096}) {
    if (json == mtu_bytes(mtu)) return mtu;
  }
  throw not_understood();
}

void decode_port(const Json& json, Host& host) {
  constexpr uint16_t kLastUnicastLid = 0xbfff;
  host.port = {unicast_address(json.at("address")),
               static_cast<uint16_t>(number_up_to(kLastUnicastLid, json.at("lid"))),
               mtu_of(json.at("mtu"))};
  host.port_description = json.at("description");
  host.address_kind = json.at("kind");
  host.has_srq = json.at("has_srq");
}

}  // namespace

std::string encode(const Host& host) {
  Json json = json_of(std::optional(host));
  json["problems"] = json_of(host.problems);
  return one_line(json);
}

std::string encode(const Outcome& outcome) {
  // JSON may take six bytes for one.
  constexpr size_t kMaxText = 400;
  constexpr size_t kMaxLines = 24;
  static_assert(6 * kMaxText * (kMaxLines + 2) < ControlConnection::kMaxMessageBytes);
  Words log;
  for (auto line = outcome.log.rbegin(); line != outcome.log.rend() && log.size() < kMaxLines;
       ++line) {
    std::string start = line->substr(0, kMaxText);
    if (std::ranges::count(log, start) == 0) log.insert(log.begin(), std::move(start));
  }
  return one_line({{"verdict", kVerdictNames.at(static_cast<size_t>(outcome.verdict))},
                   {"detail", outcome.detail.substr(0, kMaxText)},
                   {"log", log}});
}

Host decode_host(const std::string& text) try {
  const Json json = parse_shallow(text);
  Host host;
  host.version = json.at("version");
  host.system = json.at("system");
  host.processor = json.at("processor");
  host.locked_memory_limit = json.at("locked_memory_limit");
  host.libibverbs.path = json.at("libibverbs").at("path");
  host.libibverbs.private_abi = number_up_to(UINT16_MAX, json.at("libibverbs").at("private_abi"));
  host.plugin = text_or_empty(json.at("plugin").at("path"));
  const Json& device = json.at("device");
  host.device = {device.at("name"), device.at("transport"), device.at("hardware")};
  if (!json.at("port").is_null()) decode_port(json.at("port"), host);
  host.pool_ports = settings::parse_ports(json.at("pool_ports").get<std::string>()).value();
  host.pool_allow = settings::parse_subnets(json.at("pool_allow").get<std::string>()).value();
  for (const Json& address : json.at("standbys")) host.standbys.push_back(unicast_address(address));
  host.settings = json.at("settings").get<Words>();
  for (const Json& each : json.at("problems")) {
    host.problems.push_back({each.at("problem"), text_or_empty(each.at("remedy"))});
  }
  if (host.standbys.size() > Options::kMaxStandbys || (!host.port && host.problems.empty()))
    throw not_understood();
  return host;
} catch (const std::exception&) {
  throw not_understood();
}

Outcome decode_outcome(const std::string& text) try {
  const Json json = parse_shallow(text);
  const auto* name = std::ranges::find(kVerdictNames, json.at("verdict").get<std::string>());
  return {name != kVerdictNames.end() ? static_cast<Verdict>(name - kVerdictNames.begin())
                                      : Verdict::failed,
          json.at("detail"), json.at("log").get<Words>()};
} catch (const std::exception&) {
  throw not_understood();
}

}  // namespace verbshim::tools
