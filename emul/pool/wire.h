#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <utility>

// What pools say to each other; docs/wire-format.md describes it. Nothing here trusts its input.
namespace verbshim::wire {

static_assert(std::endian::native == std::endian::little, "the structs are the wire's layout");

inline constexpr uint32_t kMagic = 0x6d687376;  // "vshm"
inline constexpr uint8_t kVersion = 1;

inline constexpr uint32_t kMostCopied = 8192;  // The longest payload that travels in a frame.
inline constexpr uint32_t kFrameBytes = kMostCopied + 256;
inline constexpr uint32_t kMostMessage = 1U << 30;
inline constexpr uint32_t kMostChannels = 1024;  // On one connection, each way.
inline constexpr uint32_t kMostOffers = 32;      // Unacknowledged, on one connection.
inline constexpr uint8_t kLeastDepth = 4;
inline constexpr uint8_t kMostDepth = 16;

enum class Service : uint8_t { rd = 1, xrc = 2 };

enum class Verdict : uint8_t {
  ok,
  no_receive,    // Wait until told.
  not_ready,     // The queue pair exists and does not receive yet.
  gone,          // Not here, or no longer the same one.
  wrong_qkey,    //
  too_long,      //
  bad_memory,    // The receive's keys failed.
  needs_direct,  // Only the device can write the receive.
  invalid,       // No such receive queue pair in the SRQ's domain.
  busy,          // Out of room for now.
  joined,        // Use the connection that the two pools have, or are making.
  denied,        // By pool_allow.
  bad_version,
};

// On hardware the receive queue pair refuses a request for an XRC SRQ that is not there.
inline Verdict absent(Service service) {
  return service == Service::xrc ? Verdict::invalid : Verdict::gone;
}

// The private data of a connection request.
struct Hello {
  uint32_t magic = kMagic;
  uint8_t lowest_version = kVersion;
  uint8_t highest_version = kVersion;
  Service service = Service::rd;
  uint8_t direct = 0;       // Whether the connection is for one flow, in the programs' PDs.
  uint64_t pool = 0;        // The sender's.
  uint64_t known_pool = 0;  // The receiver's, if the sender knows it and has no connection to it.
  uint64_t source_incarnation = 0;
  uint32_t source = 0;
  uint32_t target = 0;
  uint32_t via = 0;  // XRC: the receive queue pair.
  uint32_t waited_ms = 0;
  uint32_t qkey = 0;  // Of the RDMA that a direct connection will carry.
  uint16_t patience_ms = 0;
  uint8_t depth = 0;  // Receives posted for frames.
  uint8_t reserved = 0;
};
static_assert(sizeof(Hello) == 56, "all that a request has room for");

// The private data of an acceptance or a rejection.
struct Answer {
  static constexpr uint8_t kWrongQkey = 1 << 7;  // In place of any access.

  uint32_t magic = kMagic;
  uint8_t version = kVersion;
  Verdict verdict = Verdict::ok;
  uint8_t depth = 0;
  uint8_t access = 0;  // IBV_ACCESS_REMOTE_* on a direct connection.
  uint64_t pool = 0;
  uint64_t incarnation = 0;  // The target's.
};
static_assert(sizeof(Answer) == 24);

// Each send on a connection is a frame, this header and then records, unless a Grant claimed it.
struct FrameHeader {
  static constexpr uint8_t kClosing = 1 << 0;  // Start nothing new.
  static constexpr uint8_t kDrained = 1 << 1;  // Nothing of mine is under way, nor will be.
  static constexpr uint8_t kPing = 1 << 2;

  uint16_t posted;    // Receives posted since the connection began.
  uint8_t data_seen;  // Frames with a message or an offer received since then.
  uint8_t flags;
};
static_assert(sizeof(FrameHeader) == 4);

enum class Kind : uint8_t { message = 1, ack, open, offer, grant };

// A message is followed by its payload. An offer is not: that comes as a send of its own.
struct Message {
  static constexpr uint8_t kImmediate = 1 << 0;
  static constexpr uint8_t kSolicited = 1 << 1;
  static constexpr uint8_t kWritten = 1 << 2;  // No payload: `length` bytes went by RDMA write.

  Kind kind;
  uint8_t flags;
  uint16_t channel;
  uint32_t length;
  uint32_t qkey;
  uint32_t immediate;  // In network order, as the program gave it.

  // Whether this differs from `other` only in its length and payload.
  [[nodiscard]] bool follows(const Message& other) const {
    return memcmp(this, &other, offsetof(Message, length)) == 0 && qkey == other.qkey;
  }
  [[nodiscard]] uint32_t payload_bytes() const {
    return kind == Kind::message && (flags & kWritten) == 0 ? length : 0;
  }
};
static_assert(sizeof(Message) == 16);

// Everything before `sequence` is delivered. Any verdict but ok is about `sequence` itself, and
// the channel drops all it gets until the next Open.
struct Ack {
  Kind kind;
  Verdict verdict;
  uint16_t channel;
  uint32_t sequence;
  uint32_t window;  // Receives available. With no_receive: the RNR timer's code.
};
static_assert(sizeof(Ack) == 12);

// Binds a channel to a flow. Its messages are numbered from `sequence` on.
struct Open {
  Kind kind;
  Service service;
  uint16_t channel;
  uint32_t sequence;
  uint64_t flow;
  uint64_t source_incarnation;
  uint64_t target_incarnation;
  uint32_t source;
  uint32_t target;
  uint32_t via;
  uint32_t reserved;
};
static_assert(sizeof(Open) == 48);

// The receive at `position` on the connection is the program's, for this offer's payload.
struct Grant {
  Kind kind;
  uint8_t reserved;
  uint16_t position;
  uint32_t sequence;
};
static_assert(sizeof(Grant) == 8);

// Sequence numbers wrap.
inline bool precedes(uint32_t a, uint32_t b) { return static_cast<int32_t>(a - b) < 0; }

class Reader {
 public:
  explicit Reader(std::span<const std::byte> bytes)
      : next_(bytes.data()), end_(next_ + bytes.size()) {}

  [[nodiscard]] bool done() const { return next_ == end_; }
  [[nodiscard]] Kind peek() const { return static_cast<Kind>(*next_); }

  [[nodiscard]] size_t left() const { return end_ - next_; }
  // The caller has checked what is left. Returns where the bytes began.
  const std::byte* skip(size_t bytes) { return std::exchange(next_, next_ + bytes); }

  template <typename Record>
  bool look(Record& record) const {
    if (left() < sizeof(record)) return false;
    memcpy(&record, next_, sizeof(record));
    return true;
  }

  template <typename Record>
  bool read(Record& record) {
    if (!look(record)) return false;
    skip(sizeof(record));
    return true;
  }

  bool read(Message& message, std::span<const std::byte>& payload) {
    if (!read(message) || message.length > kMostMessage || message.payload_bytes() > left()) {
      return false;
    }
    payload = {next_, message.payload_bytes()};
    next_ += payload.size();
    return true;
  }

 private:
  const std::byte* next_;
  const std::byte* end_;
};

// Calls visitor.on(record), or on(message, payload), for each record. Returns false at the first
// that is malformed or that the visitor refuses. A visitor with take_run() may read messages
// itself.
template <typename Visitor>
bool for_each_record(Reader reader, Visitor& visitor) {
  const auto visit = [&](auto record) { return reader.read(record) && visitor.on(record); };
  while (!reader.done()) {
    const Kind kind = reader.peek();
    if constexpr (requires { visitor.take_run(reader); }) {
      if (kind == Kind::message && visitor.take_run(reader)) continue;
    }
    if (kind == Kind::message || kind == Kind::offer) {
      Message message{};
      std::span<const std::byte> payload;
      if (!reader.read(message, payload) || !visitor.on(message, payload)) return false;
    } else if (!(kind == Kind::ack     ? visit(Ack{})
                 : kind == Kind::open  ? visit(Open{})
                 : kind == Kind::grant ? visit(Grant{})
                                       : false)) {
      return false;
    }
  }
  return true;
}

// Returns nothing for private data that is not ours.
template <typename Handshake>
std::optional<Handshake> parse(std::span<const std::byte> private_data) {
  Handshake handshake;
  if (!Reader(private_data).read(handshake) || handshake.magic != kMagic) return std::nullopt;
  return handshake;
}

template <typename Handshake>
std::span<const std::byte> bytes_of(const Handshake& handshake) {
  return std::as_bytes(std::span(&handshake, 1));
}

class Writer {
 public:
  explicit Writer(std::byte* frame)
      : begin_(frame), next_(frame + sizeof(FrameHeader)), end_(frame + kFrameBytes) {}

  [[nodiscard]] size_t room() const { return end_ - next_; }
  [[nodiscard]] uint32_t size() const { return static_cast<uint32_t>(next_ - begin_); }
  [[nodiscard]] bool empty() const { return size() == sizeof(FrameHeader); }
  [[nodiscard]] std::byte* next() const { return next_; }

  // The caller has checked the room.
  template <typename Record>
  void write(const Record& record) {
    memcpy(next_, &record, sizeof(record));
    next_ += sizeof(record);
  }
  void skip(size_t bytes) { next_ += bytes; }

 private:
  std::byte* begin_;
  std::byte* next_;
  std::byte* end_;
};

}  // namespace verbshim::wire
