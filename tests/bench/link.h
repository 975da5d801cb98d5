#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>

#include "tests/fabric/node.h"

namespace verbshim::bench {

using namespace test;

// What a peer needs to reach one connection. Each kind of link has its own encoding.
struct alignas(8) Card {
  std::array<uint8_t, 256> bytes;
};

struct LinkShape {
  Site site;
  uint32_t capacity;  // Of each buffer, and so the longest message.
  uint32_t window;    // Most sends outstanding.
  uint32_t receives;  // Posted to each receive queue.
};

// One end of a way to carry two-sided messages. Every message is the start of one fixed payload.
class Link {
 public:
  explicit Link(const LinkShape& shape) : shape_(shape) {}
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  // A connection is offered, then accepted with the peer's card. They are numbered from 0.
  virtual Card offer() = 0;
  virtual void accept(unsigned connection, const Card& peer) = 0;
  // Takes completions and posts each receive again.
  virtual void poll() = 0;
  // A message is on its way on this connection.
  virtual void await(unsigned /*connection*/) {}

  // The length of messages from now on. Arrivals are always checked for it, and with `verify` for
  // every byte too.
  void expect(uint32_t length, bool verify);
  // False if there is no room just now.
  bool send(unsigned connection);

  [[nodiscard]] uint32_t window() const { return shape_.window; }
  [[nodiscard]] uint64_t sent() const { return sent_; }
  [[nodiscard]] uint64_t received() const { return received_; }
  [[nodiscard]] uint64_t completed() const { return sent_ - sending_; }
  [[nodiscard]] bool is_sending() const { return sending_ != 0; }

 protected:
  static constexpr int kBatch = 16;
  static constexpr uint64_t kSeed = 1;

  virtual bool post(unsigned connection, uint32_t length) = 0;
  void note_sent() { --sending_; }
  void note_arrival(std::span<uint8_t> message);
  void note_checked_arrival() { ++received_; }

  const LinkShape shape_;

 private:
  uint32_t length_ = 0;
  bool verify_ = false;
  uint32_t sending_ = 0;
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
};

// `name` is a kind of link, and may go on after a slash: "native/control".
std::unique_ptr<Link> make_link(const std::string& name, const LinkShape& shape);

std::unique_ptr<Link> make_verbs_link(const std::string& kind, const LinkShape& shape);
std::unique_ptr<Link> make_libfabric_link(const std::string& kind, const LinkShape& shape);
std::unique_ptr<Link> make_ucx_link(const LinkShape& shape);

std::string device_at(Site site);

}  // namespace verbshim::bench
