#pragma once

#include <chrono>

#include "common/descriptor.h"
#include "tools/verbs/route.h"

// The TCP connection over which two hosts keep in step.
namespace verbshim::tools {

// The hosts cannot meet, or cannot go on.
struct ControlError : std::runtime_error {
  explicit ControlError(const std::string& problem, const char* advice = "")
      : std::runtime_error(problem), remedy(advice) {}

  const char* remedy;
};

ControlError not_understood();

// Each message is one line, whose first letter is its kind.
enum class MessageKind : char { greeting = 'g', host = 'h', number = 'n', outcome = 'o' };

// It keeps no buffer, so a process and its children can take turns at it. Every wait is bounded,
// and every failure throws ControlError.
class ControlConnection {
 public:
  static constexpr size_t kMaxMessageBytes = 64 << 10;
  using Seconds = std::chrono::seconds;

  explicit ControlConnection(Descriptor socket);
  static ControlConnection connect_to(const std::string& host, uint16_t port);

  void send(MessageKind kind, const std::string& text);
  // Leaves the message where it is. Nothing if none comes in time.
  std::optional<MessageKind> peek(Seconds timeout);
  std::string receive(MessageKind kind, Seconds timeout);

  [[nodiscard]] Address local_address() const;
  [[nodiscard]] Address remote_address() const;

 private:
  bool await_data(std::chrono::steady_clock::time_point deadline);
  size_t read_some(char* buffer, size_t size, int flags);

  Descriptor socket_;
};

class ControlListener {
 public:
  // An empty address stands for all, and port 0 for any that is free.
  ControlListener(const std::string& address, uint16_t port);

  [[nodiscard]] uint16_t port() const;
  ControlConnection accept_next();

 private:
  Descriptor socket_;
};

}  // namespace verbshim::tools
