#include "tools/hosts/meeting.h"

#include <sys/socket.h>
#include <sys/wait.h>

#include <cstdio>

#include "tools/hosts/diagnosis.h"
#include "tools/output/text.h"

namespace verbshim::tools {
namespace {

const char* command_of(Purpose purpose) { return purpose == Purpose::check ? "check" : "bench"; }

// The number is that of the protocol, which covers the steps of every test.
std::string greeting_of(Purpose purpose) {
  return std::string("verbshim 1 ") + command_of(purpose);
}

void greet(ControlConnection& control, Purpose purpose, std::chrono::seconds timeout) {
  control.send(MessageKind::greeting, greeting_of(purpose));
  const std::string greeting = control.receive(MessageKind::greeting, timeout);
  if (greeting == greeting_of(purpose)) return;
  const Purpose other = purpose == Purpose::check ? Purpose::bench : Purpose::check;
  if (greeting != greeting_of(other)) throw not_understood();
  throw ControlError(std::string("The other end runs verbshim ") + command_of(other) + ".",
                     "Run the same command at both ends.");
}

ControlConnection call_server(const Meeting& meeting, Purpose purpose) {
  ControlConnection control = ControlConnection::connect_to(meeting.host, meeting.tcp_port);
  greet(control, purpose, std::chrono::seconds(30));
  return control;
}

// Whatever else connects, such as a health probe, is turned away.
ControlConnection await_client(const Meeting& meeting, Purpose purpose) {
  ControlListener listener(meeting.bind, meeting.tcp_port);
  const std::string port = std::to_string(listener.port());
  print_error("waiting on TCP port " + port + "; on the other host run: verbshim " +
              command_of(purpose) +
              (listener.port() == Meeting().tcp_port ? "" : " --tcp-port " + port) + " THIS_HOST");
  for (;;) {
    ControlConnection control = listener.accept_next();
    const std::string caller = control.remote_address().text();
    try {
      greet(control, purpose, std::chrono::seconds(5));
      return control;
    } catch (const ControlError& error) {
      print_error("turned " + caller + " away: " + error.what());
    }
  }
}

// The server ends when the client closes its socket, if not before.
void run_both_ends(const std::function<void(ControlConnection, bool)>& take_part) {
  std::array<int, 2> sockets{};
  must(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets.data()), "socketpair");
  Descriptor client(sockets[0]);
  Descriptor server(sockets[1]);
  fflush(nullptr);
  const pid_t child = fork();
  if (child < 0) fail("fork", errno);
  if (child == 0) {
    client = Descriptor();
    attempt([&] { take_part(ControlConnection(std::move(server)), true); });
    _exit(0);
  }
  server = Descriptor();
  const ScopeExit reap([child] { waitpid(child, nullptr, 0); });
  take_part(ControlConnection(std::move(client)), false);
}

}  // namespace

Findings meet(const Meeting& meeting, Purpose purpose, const PortChoice& choice,
              const std::function<void(Session&)>& tests) {
  Findings findings;
  const auto take_part = [&](ControlConnection control, bool serves) {
    Session session(control, serves, choice, findings);
    if (session.introduce(purpose)) {
      tests(session);
      diagnose(findings);
    }
    if (findings.problems.empty()) findings.code = kSuccess;
    if (!session.here().port) findings.code = kNothingThere;
  };
  try {
    if (meeting.serve) {
      take_part(await_client(meeting, purpose), true);
    } else if (!meeting.host.empty()) {
      take_part(call_server(meeting, purpose), false);
    } else {
      run_both_ends(take_part);
    }
  } catch (const ControlError& error) {
    findings.problems.push_back({error.what(), error.remedy});
  }
  return findings;
}

}  // namespace verbshim::tools
