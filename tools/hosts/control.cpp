#include "tools/hosts/control.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <cstring>
#include <thread>

namespace verbshim::tools {
namespace {

using SteadyClock = std::chrono::steady_clock;

constexpr const char* kHasGone = "The other end has closed the connection.";

Owned<addrinfo> look_up(const char* host, uint16_t port, int flags) {
  addrinfo hints{};
  hints.ai_flags = flags;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host, std::to_string(port).c_str(), &hints, &found)) {
    throw ControlError(std::string("Cannot find the host ") + host + ": " + gai_strerror(error) +
                       ".");
  }
  return {found, freeaddrinfo};
}

Descriptor stream_socket(int family) {
  return {socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0), std::nothrow};
}

// An option that the socket's family lacks is not needed there.
template <class Value>
void set_socket_option(const Descriptor& socket, int level, int name, const Value& value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

// This bounds connect() too.
void limit_sends(const Descriptor& socket) {
  set_socket_option(socket, SOL_SOCKET, SO_SNDTIMEO, timeval{.tv_sec = 10, .tv_usec = 0});
}

sockaddr_storage name_of(const Descriptor& socket, int (*get)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage name{};
  socklen_t length = sizeof name;
  get(socket.get(), reinterpret_cast<sockaddr*>(&name), &length);
  return name;
}

}  // namespace

ControlConnection::ControlConnection(Descriptor socket) : socket_(std::move(socket)) {
  limit_sends(socket_);
  set_socket_option(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
}

ControlConnection ControlConnection::connect_to(const std::string& host, uint16_t port) {
  const Owned<addrinfo> addresses = look_up(host.c_str(), port, 0);
  // A script may start both ends at once.
  const auto deadline = SteadyClock::now() + Seconds(5);
  int error = 0;
  do {
    if (error != 0) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    for (const addrinfo* each = addresses.get(); each != nullptr; each = each->ai_next) {
      Descriptor made = stream_socket(each->ai_family);
      if (made) limit_sends(made);
      if (made && connect(made.get(), each->ai_addr, each->ai_addrlen) == 0) {
        return ControlConnection(std::move(made));
      }
      if (error != ECONNREFUSED) error = errno == EINPROGRESS ? ETIMEDOUT : errno;
    }
  } while (error == ECONNREFUSED && SteadyClock::now() < deadline);
  throw ControlError("Cannot connect to TCP port " + std::to_string(port) + " of " + host + ": " +
                         strerror(error) + ".",
                     error == ECONNREFUSED
                         ? "Install verbshim there and start the same command with --server. If it "
                           "runs, a firewall rejects the port."
                         : "A firewall drops the port, or the host is out of reach. Open the port, "
                           "or choose another with --tcp-port at both ends.");
}

void ControlConnection::send(MessageKind kind, const std::string& text) {
  const std::string line = static_cast<char>(kind) + text + '\n';
  if (::send(socket_.get(), line.data(), line.size(), MSG_NOSIGNAL) !=
      static_cast<ssize_t>(line.size())) {
    throw ControlError(kHasGone);
  }
}

bool ControlConnection::await_data(SteadyClock::time_point deadline) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - SteadyClock::now());
  pollfd readable{socket_.get(), POLLIN, 0};
  return poll(&readable, 1, static_cast<int>(std::max<int64_t>(left.count(), 0))) > 0;
}

size_t ControlConnection::read_some(char* buffer, size_t size, int flags) {
  const ssize_t count = recv(socket_.get(), buffer, size, flags | MSG_DONTWAIT);
  if (count <= 0) throw ControlError(kHasGone);
  return count;
}

std::optional<MessageKind> ControlConnection::peek(Seconds timeout) {
  if (!await_data(SteadyClock::now() + timeout)) return std::nullopt;
  char letter = 0;
  read_some(&letter, 1, MSG_PEEK);
  return static_cast<MessageKind>(letter);
}

std::string ControlConnection::receive(MessageKind kind, Seconds timeout) {
  const auto deadline = SteadyClock::now() + timeout;
  std::string line;
  while (!line.ends_with('\n')) {
    if (!await_data(deadline)) {
      throw ControlError("The other end has not answered in " + std::to_string(timeout.count()) +
                         " s.");
    }
    std::array<char, 4096> buffer{};
    const std::string_view waiting(buffer.data(),
                                   read_some(buffer.data(), buffer.size(), MSG_PEEK));
    const size_t wanted = std::min(waiting.find('\n'), waiting.size() - 1) + 1;
    line.append(buffer.data(), read_some(buffer.data(), wanted, 0));
    if (line[0] != static_cast<char>(kind)) throw not_understood();
    if (line.size() > kMaxMessageBytes)
      throw ControlError("The other end sent too long a message.");
  }
  return line.substr(1, line.size() - 2);
}

Address ControlConnection::local_address() const {
  const sockaddr_storage name = name_of(socket_, getsockname);
  return Address::of(reinterpret_cast<const sockaddr&>(name));
}

Address ControlConnection::remote_address() const {
  const sockaddr_storage name = name_of(socket_, getpeername);
  return Address::of(reinterpret_cast<const sockaddr&>(name));
}

ControlError not_understood() {
  return ControlError(
      "The other end sent something that this verbshim does not understand.",
      "See that the host and --tcp-port are right, and use one release at both ends.");
}

ControlListener::ControlListener(const std::string& address, uint16_t port) {
  // An IPv6 socket takes IPv4 too, but some kernels have none.
  const char* everywhere = stream_socket(AF_INET6) ? "::" : "0.0.0.0";
  const Owned<addrinfo> found =
      look_up(address.empty() ? everywhere : address.c_str(), port, AI_PASSIVE);
  socket_ = stream_socket(found->ai_family);
  set_socket_option(socket_, SOL_SOCKET, SO_REUSEADDR, 1);
  set_socket_option(socket_, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(socket_.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      listen(socket_.get(), 8) != 0) {
    const std::string why = strerror(errno);
    throw ControlError(
        "Cannot listen on TCP port " + std::to_string(port) + ": " + why + ".",
        "Choose another with --tcp-port at both ends, or another address with --bind.");
  }
}

uint16_t ControlListener::port() const {
  const sockaddr_storage name = name_of(socket_, getsockname);
  return be16toh(reinterpret_cast<const sockaddr_in6&>(name).sin6_port);  // IPv4 has it there too.
}

ControlConnection ControlListener::accept_next() {
  for (;;) {
    Descriptor accepted(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC), std::nothrow);
    if (accepted) return ControlConnection(std::move(accepted));
    if (errno != ECONNABORTED && errno != EINTR) fail("accept", errno);
  }
}

}  // namespace verbshim::tools
