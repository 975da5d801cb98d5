#include "tools/hosts/session.h"

#include <charconv>
#include <cstdlib>

#include "tools/hosts/diagnosis.h"
#include "tools/hosts/messages.h"

namespace verbshim::tools {
namespace {

constexpr std::chrono::seconds kLongestStep{kChildSeconds + 15};

}  // namespace

Session::Session(ControlConnection& control, bool serves, const PortChoice& chosen,
                 Findings& findings)
    : TestBed(chosen), control_(control), findings_(findings) {
  is_server = serves;
}

bool Session::introduce(Purpose purpose) {
  auto& hosts = findings_.hosts;
  hosts[is_server ? 1 : 0] = describe_this_host(purpose, choice, control_.local_address());
  control_.send(MessageKind::host, encode(here()));
  hosts[is_server ? 0 : 1] = decode_host(control_.receive(MessageKind::host, kLongestStep));
  for (size_t end = 0; end < kRoles.size(); ++end) {
    for (const auto& [problem, remedy] : hosts[end]->problems) {
      findings_.problems.push_back({std::string("On the ") + kRoles[end] + ": " + problem, remedy});
    }
  }
  if (!here().port || !there().port) return false;
  if (const std::optional<Advice> mismatch = address_mismatch(*hosts[0], *hosts[1])) {
    findings_.problems.push_back(*mismatch);
    return false;
  }
  other_port = there().port;
  // On iWARP these are TCP ports, and a firewall need let no others through.
  cm_ports = here().pool_ports;
  return true;
}

const Trial& Session::run(const std::string& name, const Feature* feature,
                          const std::function<std::string(TestBed&)>& test, unsigned seconds) {
  Trial trial{name, {}};
  const std::string own_outcome = encode(run_here(feature, test, seconds));
  control_.send(MessageKind::outcome, own_outcome);
  trial.ends[is_server ? 1 : 0] = decode_outcome(own_outcome);
  trial.ends[is_server ? 0 : 1] = await_outcome();
  return findings_.trials.emplace_back(std::move(trial));
}

Outcome Session::run_here(const Feature* feature, const std::function<std::string(TestBed&)>& test,
                          unsigned seconds) {
  const bool lacks_plugin = feature != nullptr && here().plugin.empty();
  if (lacks_plugin && (feature->needs_both_ends || there().plugin.empty())) {
    return {Verdict::failed, "the plugin is not loaded", {}};
  }
  std::string remark;
  for (size_t end = 0; feature != nullptr && end < kRoles.size(); ++end) {
    if (findings_.hosts[end]->plugin.empty())
      remark = std::string(", not emulated on the ") + kRoles[end];
  }
  return run_test(
      lacks_plugin ? nullptr : feature, here().plugin,
      [&] {
        // The plugin gives up before the test does, and so says why. The ends wait for each other
        // before they leave, so nothing is owed then.
        setenv("VERBSHIM_RD_TIMEOUT", "12s", 1);
        setenv("VERBSHIM_RD_LINGER", "0", 1);
        return test(*this) + remark;
      },
      seconds);
}

// A test that ended early here has left the other end's last numbers unread.
Outcome Session::await_outcome() {
  constexpr int kMaxUnread = 2;
  for (int i = 0; i < kMaxUnread && control_.peek(kLongestStep) == MessageKind::number; ++i) {
    control_.receive(MessageKind::number, kLongestStep);
  }
  return decode_outcome(control_.receive(MessageKind::outcome, kLongestStep));
}

bool Session::run_basic_tests() {
  // Soft-iWARP stays inside rdma_connect for minutes if its packets are dropped.
  constexpr unsigned kReachSeconds = 15;
  return run("reach", nullptr, test_reach, kReachSeconds).passed() &&
         run("rc", nullptr, test_plain_rc).passed();
}

uint32_t Session::exchange(uint32_t number) {
  control_.send(MessageKind::number, std::to_string(number));
  if (control_.peek(kLongestStep) == MessageKind::outcome) throw OtherEndGaveUp();
  const std::string text = control_.receive(MessageKind::number, kLongestStep);
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) throw not_understood();
  return number;
}

void Session::check_other_end() {
  if (control_.peek({}) == MessageKind::outcome) throw OtherEndGaveUp();
}

}  // namespace verbshim::tools
