#pragma once

#include <algorithm>
#include <array>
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
inline constexpr uint8_t kMinVersion = 1;
inline constexpr uint8_t kMaxVersion = 2;

// Feature bits, from version 2 on.
inline constexpr uint8_t kInvalidates = 1 << 0;  // A rendezvous payload may invalidate an rkey.
inline constexpr uint8_t kRaw = 1 << 1;          // RawOffer records, and raw connections.
inline constexpr uint8_t kDatagrams = 1 << 2;    // DatagramPort records, and datagrams.
inline constexpr uint8_t kStandby = 1 << 3;  // StandbyAddresses, rerouted requests and key records.
inline constexpr uint8_t kFeatures = kInvalidates | kRaw | kDatagrams | kStandby;

inline constexpr uint32_t kMaxEager = 8192;  // Bytes of the longest payload inside a frame.
inline constexpr uint32_t kFrameBytes = kMaxEager + 256;
inline constexpr uint32_t kMaxMessage = 1U << 30;  // Bytes.
inline constexpr uint32_t kMaxStreams = 1024;      // On one connection, each way.
inline constexpr uint32_t kMaxRts = 32;            // Unacknowledged, on one connection.
inline constexpr uint8_t kMinDepth = 4;            // Receives that an end keeps posted for frames.
inline constexpr uint8_t kMaxDepth = 16;

enum class Service : uint8_t { rd = 1, xrc = 2 };

// The answer to a message or to a connection request.
enum class Status : uint8_t {
  ok,
  no_receive,    // The sender waits for an ack that says ok.
  not_ready,     // The queue pair exists and does not receive yet.
  gone,          // It does not exist, or is no longer the same incarnation.
  wrong_qkey,    // The Q_Key is not the queue pair's.
  too_long,      // For the receive, which has completed in error.
  bad_memory,    // The receive's keys are bad, and it has completed in error.
  needs_direct,  // Only the device can write the receive.
  invalid,       // XRC: there is no such SRQ, or no such receive queue pair in its domain.
  busy,          // There is no room for now.
  joined,        // The sender must use the connection that the two pools have, or are making.
  denied,        // By pool_allow.
  bad_version,   // The two ends have no version in common.
};

// The status for a target that is not there. On hardware an XRC receive queue pair refuses it.
inline Status absent(Service service) {
  return service == Service::xrc ? Status::invalid : Status::gone;
}

// The private data of a connection request. An incarnation is a random number that changes when a
// queue pair is reset, and a pool is known by another. Neither is ever zero.
struct Hello {
  static constexpr size_t kMinBytes = 56;
  static constexpr uint8_t kRawConnection = 2;  // A value of `direct`, only after a RawOffer.
  // A flag among the features. The request comes by a path other than the programs' own, and
  // `known_pool` holds the token of their addresses, plus 1 if it would not have been zero.
  static constexpr uint8_t kRerouted = 1 << 7;

  uint32_t magic = kMagic;
  uint8_t min_version = kMinVersion;  // The sender speaks these and all between.
  uint8_t max_version = kMaxVersion;
  Service service = Service::rd;
  uint8_t direct = 0;       // 1 if the connection is for one flow, in the programs' PDs.
  uint64_t pool = 0;        // The sender's.
  uint64_t known_pool = 0;  // The receiver's if the sender knows it and has no connection; else 0.
  uint64_t source_incarnation = 0;
  uint32_t source = 0;      // The number of the sending queue pair.
  uint32_t target = 0;      // The number of the RD queue pair or XRC SRQ.
  uint32_t recv_qpn = 0;    // XRC: the number of the receive queue pair.
  uint32_t waited_ms = 0;   // For a connection so far. A full pool serves the longest wait first.
  uint32_t qkey = 0;        // Of all RDMA on a direct connection, or messages on a raw one.
  uint16_t timeout_ms = 0;  // Until the sender gives this attempt up.
  uint8_t depth = 0;        // Receives posted for frames, from kMinDepth to kMaxDepth.
  uint8_t features = 0;     // The bits that the sender offers; zero in version 1.
};
static_assert(sizeof(Hello) == Hello::kMinBytes, "all that a request has room for");

// The private data of an acceptance or a rejection.
struct Answer {
  static constexpr size_t kMinBytes = 24;        // Version 1 ends before `features`.
  static constexpr uint8_t kWrongQkey = 1 << 7;  // In place of any access.

  uint32_t magic = kMagic;
  uint8_t version = kMinVersion;  // In an acceptance, the highest that both ends speak.
  Status status = Status::ok;
  uint8_t depth = 0;         // As in Hello.
  uint8_t access = 0;        // The IBV_ACCESS_REMOTE_* flags of a direct connection.
  uint64_t pool = 0;         // The receiver's.
  uint64_t incarnation = 0;  // The target's; zero if there is none.
  uint64_t features = 0;     // The bits in use, all of which the sender has offered.
};
static_assert(sizeof(Answer) == 32);

// Each send on a connection is a frame, this header and then records, unless a CTS has claimed it.
// Counts start at zero with the connection, and wrap.
struct FrameHeader {
  static constexpr uint8_t kClosing = 1 << 0;  // Neither end may start anything new.
  static constexpr uint8_t kDrained = 1 << 1;  // Nothing of the sender's is in flight, nor will be.
  static constexpr uint8_t kPing = 1 << 2;     // The receiver must send a frame.

  uint16_t posted;    // Receives posted. The peer never makes more sends than this.
  uint8_t data_seen;  // Frames received that held a message or an RTS.
  uint8_t flags;
};
static_assert(sizeof(FrameHeader) == 4);

enum class Kind : uint8_t {
  message = 1,
  ack,
  open,
  rts,
  cts,
  first_extension = 128,
  raw_offer = first_extension,
  datagram_port,
  standby_addresses,
  key_query,
  key_answer,
  key_revoked,
};

// A message is followed by its payload. An RTS (request to send) is not: that comes as a send of
// its own, after the CTS (clear to send). Each takes its stream's next sequence number.
struct Message {
  static constexpr uint8_t kImmediate = 1 << 0;
  static constexpr uint8_t kSolicited = 1 << 1;
  static constexpr uint8_t kWritten = 1 << 2;  // No payload: `length` bytes went by RDMA write.

  Kind kind;
  uint8_t flags;
  uint16_t stream;     // An earlier Open has bound it.
  uint32_t length;     // Bytes, at most kMaxMessage.
  uint32_t qkey;       // Zero for XRC.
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

// Any status but ok refuses `sequence`, and the stream drops all it gets until the next Open.
struct Ack {
  Kind kind;
  Status status;
  uint16_t stream;
  uint32_t sequence;  // Every message before it has been delivered.
  uint32_t window;    // Receives that are posted. With no_receive, the RNR timer's code.
};
static_assert(sizeof(Ack) == 12);

// Binds a stream to a flow. The sender has nothing of that flow's in flight on the connection.
struct Open {
  Kind kind;
  Service service;
  uint16_t stream;    // Below kMaxStreams; 0 on a direct connection.
  uint32_t sequence;  // Of the next message. The sender has given up any that this skips.
  uint64_t flow;      // Stays the same from one connection to the next.
  uint64_t source_incarnation;
  uint64_t target_incarnation;  // Another one refuses the flow.
  uint32_t source;              // These three are as in Hello.
  uint32_t target;
  uint32_t recv_qpn;
  uint32_t reserved;
};
static_assert(sizeof(Open) == 48);

// Says that a receive of the program's is posted on the connection, for the payload of one RTS.
struct Cts {
  Kind kind;
  uint8_t reserved;
  uint16_t position;  // In the count of sends. It grows with each CTS, and is below `posted`.
  uint32_t sequence;  // Of the RTS.
};
static_assert(sizeof(Cts) == 8);

// From version 2 on, a record that a receiver skips if it does not know the kind.
struct Extension {
  Kind kind;  // At least first_extension.
  uint8_t reserved;
  uint16_t length;  // Bytes that follow.
};
static_assert(sizeof(Extension) == 4);

// An extension's body. The receiver would accept a raw connection for this stream's flow. On that,
// one frame goes each way, an Open and its Ack. Every later send is the next message, bare.
struct RawOffer {
  uint32_t stream;
  uint32_t qkey;  // That the receiver admits.
};

// An extension's body. The sender's pool takes datagrams from the receiver's.
struct DatagramPort {
  uint32_t qp_num;  // Of a UD queue pair with kDatagramQkey.
};

// An extension's body. The sender's pool can be reached at these addresses too. It counts only on a
// connection between the programs' own addresses.
struct StandbyAddresses {
  static constexpr uint32_t kMax = 4;

  uint32_t count;                                       // At most kMax.
  std::array<std::array<uint8_t, 16>, kMax> addresses;  // GIDs; IPv4 is in its mapped form.
};

// The body of key_query and of key_revoked, on a direct connection whose passive end is on a
// standby. The active end asks for one key at a time, and forgets an answer that is revoked.
struct Key {
  uint32_t rkey;  // As the programs know it.
};

struct KeyAnswer {
  uint32_t rkey;          // Of the query.
  uint32_t standby_rkey;  // For RDMA on this connection. Zero if there is none.
};

inline constexpr uint32_t kDatagramQkey = 0x76736864;
inline constexpr uint32_t kMaxDatagram = 1024;  // Bytes.

// The head of a datagram. Data goes on with an Open, whose sequence is that of the oldest message
// that the sender still has, and then messages on stream 0. An ack ends here.
struct Datagram {
  uint64_t pair;      // Both pools work this out from their ids and addresses.
  uint64_t flow;      // As in Open.
  uint32_t sequence;  // Data: of its first message. An ack: as in Ack.
  Kind kind;          // message or ack.
  Status status;      // Of an ack.
  uint8_t has_room;   // 1 if the sender's pool has connection slots to spare.
  uint8_t reserved;
};
static_assert(sizeof(Datagram) == 24);

// Sequence numbers wrap.
inline bool precedes(uint32_t a, uint32_t b) { return static_cast<int32_t>(a - b) < 0; }

// Reads records from a frame. Calls that return a bool give false if too little is left.
class Reader {
 public:
  explicit Reader(std::span<const std::byte> bytes)
      : next_(bytes.data()), end_(next_ + bytes.size()) {}

  [[nodiscard]] size_t left() const { return end_ - next_; }
  [[nodiscard]] bool done() const { return next_ == end_; }
  [[nodiscard]] Kind next_kind() const { return static_cast<Kind>(*next_); }
  // The caller has checked what is left. Returns where the bytes began.
  const std::byte* skip(size_t bytes) { return std::exchange(next_, next_ + bytes); }

  template <typename Record>
  bool peek(Record& record) const {
    if (left() < sizeof(record)) return false;
    memcpy(&record, next_, sizeof(record));
    return true;
  }
  template <typename Record>
  bool read(Record& record) {
    if (!peek(record)) return false;
    skip(sizeof(record));
    return true;
  }

 private:
  const std::byte* next_;
  const std::byte* end_;
};

// Calls visitor.on(record), or on(record, bytes) for one that has a body. Returns false at the
// first that is malformed or that the visitor refuses. A visitor with take_run() may read messages
// itself.
template <typename Visitor>
bool for_each_record(Reader reader, Visitor& visitor) {
  const auto visit = [&](auto record) { return reader.read(record) && visitor.on(record); };
  const auto visit_with_body = [&](const auto& record, size_t bytes) {
    return bytes <= reader.left() && visitor.on(record, {reader.skip(bytes), bytes});
  };
  while (!reader.done()) {
    const Kind kind = reader.next_kind();
    if constexpr (requires { visitor.take_run(reader); }) {
      if (kind == Kind::message && visitor.take_run(reader)) continue;
    }
    bool taken = false;
    if (kind == Kind::ack) {
      taken = visit(Ack{});
    } else if (kind == Kind::message || kind == Kind::rts) {
      Message message{};
      taken = reader.read(message) && message.length <= kMaxMessage &&
              visit_with_body(message, message.payload_bytes());
    } else if (kind >= Kind::first_extension) {
      Extension extension{};
      taken = reader.read(extension) && visit_with_body(extension, extension.length);
    } else {
      taken = kind == Kind::open ? visit(Open{}) : kind == Kind::cts && visit(Cts{});
    }
    if (!taken) return false;
  }
  return true;
}

// Returns nothing for private data that is not ours. Fields past its end keep their defaults.
template <typename Handshake>
std::optional<Handshake> parse(std::span<const std::byte> private_data) {
  if (private_data.size() < Handshake::kMinBytes) return std::nullopt;
  Handshake handshake;
  std::copy_n(private_data.begin(), std::min(private_data.size(), sizeof(handshake)),
              reinterpret_cast<std::byte*>(&handshake));
  return handshake.magic == kMagic ? std::optional(handshake) : std::nullopt;
}

template <typename Handshake>
std::span<const std::byte> bytes_of(const Handshake& handshake) {
  return std::as_bytes(std::span(&handshake, 1));
}

// Appends records to a frame, behind the room for its header. The caller checks room() first.
class Writer {
 public:
  Writer(std::byte* frame, uint32_t capacity, size_t header = sizeof(FrameHeader))
      : begin_(frame), next_(frame + header), end_(frame + capacity) {}

  [[nodiscard]] const std::byte* begin() const { return begin_; }
  [[nodiscard]] uint32_t size() const { return static_cast<uint32_t>(next_ - begin_); }
  [[nodiscard]] size_t room() const { return end_ - next_; }
  [[nodiscard]] bool empty() const { return size() == sizeof(FrameHeader); }
  [[nodiscard]] std::byte* next() const { return next_; }
  void skip(size_t bytes) { next_ += bytes; }

  template <typename Record>
  void write(const Record& record) {
    memcpy(next_, &record, sizeof(record));
    next_ += sizeof(record);
  }
  // Returns false, having written nothing, if there is no room.
  template <typename Body>
  bool write_extension(Kind kind, const Body& body) {
    if (room() < sizeof(Extension) + sizeof(body)) return false;
    write(Extension{kind, 0, sizeof(body)});
    write(body);
    return true;
  }

 private:
  std::byte* begin_;
  std::byte* next_;
  std::byte* end_;
};

}  // namespace verbshim::wire
