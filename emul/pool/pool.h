#pragma once

#include <functional>
#include <random>

#include "emul/engine.h"
#include "emul/pool/connection.h"
#include "emul/pool/listeners.h"
#include "emul/pool/quota.h"

namespace verbshim {

// The bounded pool of RC connections that carries a context's RD and XRC traffic. The gate's lock
// guards it, its connections and its endpoints, and comes before any receive queue's lock.
// Pollers and posters move data. Only the background thread and destroy calls talk to librdmacm.
class Pool final : public Engine, private Quota::Holder {
 public:
  // Holds no thread, queue or descriptor until open().
  explicit Pool(Host& host);
  ~Pool();

  [[nodiscard]] Lock& lock() const { return gate_.lock; }

  // Called without the lock (pool.cpp, linger.cpp).

  void open();
  // Where the real UD queue pairs complete their sends.
  [[nodiscard]] ibv_cq* plain_cq() const { return plain_cq_; }
  // Each waits, for rd_linger at most, while something is owed: by an endpoint, from a memory
  // region, or by any pool of the process.
  void linger(const Sender* sender);
  void linger_for(uint32_t lkey);
  static void linger_at_exit();

  // Called with the lock.

  // endpoints.cpp
  void add(Sender& sender);
  // Returns false if other processes hold every port that the receiver's number selects.
  bool add(Receiver& receiver);
  // A number in [first, last] that no other process on the host can have, and the receiver added.
  void add_with_free_number(Receiver& receiver, uint32_t first, uint32_t last);
  void remove(Receiver& receiver);
  void remove(Sender& sender);
  [[noreturn]] void fail_for_lack_of_ports() const;
  // The device lets go of all the sender's requests, and its peers are forgotten.
  void reset(Sender& sender);
  // Like reset(), but safe inside a poll, and the requests complete as flushed.
  void flush(Sender& sender);
  // The real UD queue pair has been reset or destroyed.
  void forget_plain_sends(const Sender& sender);
  // The receiver's senders are told that it has gone, and its loans come back.
  void reset(Receiver& receiver);
  // What some receiver admits has changed.
  void review_admissions();

  // sending.cpp
  Flow& flow_to(Sender& sender, const Destination& destination, uint32_t number);
  // `is_last` says that the program is posting nothing behind it.
  [[gnu::always_inline]] void enqueue(Flow& flow, Request& request, bool is_last) {
    request.sequence = flow.peer.next_sequence;
    // RDMA takes no number, unless a message follows it.
    if ((request.traits & Request::kOperation) == 0 ||
        request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
      ++flow.peer.next_sequence;
    }
    const bool was_empty = flow.unsent.empty();
    if (was_empty && is_last && send_alone(flow, request)) return;
    flow.unsent.push_back(request);
    // Behind others it is on its way already, unless it makes a frame worth sending.
    const bool fills_frame = flow.state == Flow::State::open &&
                             (flow.connection->backlog +=
                              request.record.length + sizeof(wire::Message)) >= wire::kMostCopied;
    if (was_empty || fills_frame) schedule(flow);
  }
  // Sends what is worth sending now, and hands out the completions that are due.
  void transmit() {
    if (!busy_.empty() || !unsettled_.empty() || !plain_ready_.empty()) transmit_now(false);
  }
  void finish(Sender& sender, Request& request, ibv_wc_status status) {
    request.status = status;
    request.done = true;
    unsettled_.push_back(sender);
  }

 private:
  class Frame;
  static constexpr uint32_t kMostPlainSends = 256;
  // Past this many unanswered frames, messages wait to share the next one.
  static constexpr uint8_t kEagerFrames = 4;
  // The same for a while after a frame was shared by many. A peer answers this many at once.
  static constexpr uint8_t kEagerFramesInAStream = 2;
  // An ack waits this many polls for a reply to ride on. Many programs poll a queue dry first.
  static constexpr int kPollsBeforeAck = 8;
  struct PlainSend {
    Flow* flow = nullptr;  // Null if it was given up.
    Sender* sender = nullptr;
  };

  // pool.cpp
  void absorb(int count, Harvest& harvest) override;
  int finish_poll(CompletionQueue& cq, int work, int count, ibv_wc* wc) override;
  int finish_lone(CompletionQueue& cq, int count, ibv_wc* wc);
  template <typename Take>
  void take_turn(Harvest& harvest, Take take);
  void review_chores() {
    gate_.chores = !postponed_.empty() || has_more_lanes_ ? Gate::kChores : 0;
  }
  void postpone(Connection& connection) {
    if (postponed_.empty()) polls_left_ = kPollsBeforeAck;
    postponed_.push_back(connection);
    gate_.chores = Gate::kChores;
  }
  void drain();
  void dispatch(const ibv_wc& wc);
  Time housekeep(Time now) override;
  void ask_for_room() override;
  [[nodiscard]] uint64_t identity() const override { return id_; }
  [[gnu::noinline]] void call_background();
  void due_at(Time time) { next_due_ = std::min(next_due_, time); }
  Clock::duration jitter(Clock::duration around);

  // sending.cpp
  void schedule(Flow& flow) {
    if (flow.state != Flow::State::open) [[unlikely]] {
      return find_way(flow);
    }
    Connection& connection = *flow.connection;
    connection.ready.push_back(flow);
    if (connection.direct || wants_data(connection)) busy_.push_back(connection);
  }
  static bool wants_data(const Connection& connection) {
    const uint8_t eager = connection.streaming != 0 ? kEagerFramesInAStream : kEagerFrames;
    return uint8_t(connection.data_sent - connection.data_answered) < eager ||
           connection.backlog >= wire::kMostCopied;
  }
  static void count_data_frame(Connection& connection, uint64_t messages) {
    ++connection.data_sent;
    if (messages >= kEagerFrames) {
      connection.streaming = kEagerFrames;
    } else if (connection.streaming != 0) {
      --connection.streaming;
    }
  }
  [[gnu::noinline]] void find_way(Flow& flow);
  void transmit_now(bool with_postponed);
  static bool must_speak(const Connection& connection) {
    return connection.must_send || connection.flags != connection.flags_sent ||
           connection.data_unanswered > 1 || connection.must_return_credit();
  }
  [[gnu::noinline]] void pump(Connection& connection, bool with_postponed);
  bool send_granted(Connection& connection);
  void write_acks(Connection& connection, wire::Writer& writer);
  bool write_flows(Connection& connection, wire::Writer& writer);
  bool write_messages(Flow& flow, wire::Writer& writer, bool& wrote);
  void write_open(Flow& flow, wire::Writer& writer);
  std::optional<wire::Kind> next_message(Flow& flow);
  bool copy_payload(const Sender& sender, const Request& request, std::byte* to) const;
  ibv_wc_status expose(Sender& sender, Request& request);
  void post_operation(Flow& flow);
  void fail_front(Flow& flow, ibv_wc_status status);

  // runs.cpp. Each returns whether it took anything.
  bool send_alone(Flow& flow, Request& request);
  bool write_run(Flow& flow, wire::Writer& writer);
  bool deliver_run(Connection& connection, wire::Reader& reader);
  const std::byte* payload_of(const Sender& sender, const Request& request);

  // acks.cpp
  bool on_ack(Connection& connection, const wire::Ack& ack);
  [[gnu::noinline]] bool on_stop(Flow& flow, const wire::Ack& ack);
  bool stall(Flow& flow, wire::Verdict verdict, uint32_t rnr_timer);
  static bool on_grant(Connection& connection, const wire::Grant& grant);
  [[gnu::noinline]] void on_operation_done(Connection& connection, const ibv_wc& wc);
  void rewind(Flow& flow);
  void fail_flow(Flow& flow, ibv_wc_status status);
  void learn(Sender& sender, const PeerKey& key, uint64_t incarnation, uint64_t pool);

  // receiving.cpp
  void on_receive(Connection& connection, const ibv_wc& wc);
  [[gnu::noinline]] void distrust(Connection& connection);
  void answer(Connection& connection);
  [[gnu::noinline]] bool on_message(Connection& connection, const wire::Message& message,
                                    std::span<const std::byte> payload);
  bool admits(Binding& binding, const wire::Message& message, uint32_t sequence);
  bool on_offer(Binding& binding, const wire::Message& offer, const ReceiveQueue::Arrival& arrival,
                uint32_t sequence);
  [[gnu::noinline]] bool on_landing(Connection& connection, const ibv_wc& wc);
  [[gnu::noinline]] bool on_open(Connection& connection, const wire::Open& open);
  bool recall_landings(const Inflow& inflow);
  Inflow* find_inflow(Receiver& receiver, uint64_t id, uint32_t first);
  void refuse(Binding& binding, wire::Verdict verdict);
  void refuse(Binding& binding, ReceiveQueue::Outcome outcome);
  void unbind(Binding& binding);
  void receives_posted() override;

  // plain.cpp
  void go_plain(Flow& flow);
  [[gnu::noinline]] void send_plain();
  [[gnu::noinline]] void on_plain_done(const ibv_wc& wc);

  // connecting.cpp
  Connection& new_connection();
  void equip(Connection& connection, ibv_pd* pd, uint32_t max_sge);
  void start_attempt(Flow& flow, Time now);
  void on_cm_event(const CmEvent& event, Time now);
  void on_fault(Connection& connection, const char* what, Time now);
  [[nodiscard]] uint8_t most_reads() const;
  static void try_next_port(Flow& flow);
  void send_request(Connection& connection, Time now);
  void on_accepted(Connection& connection, const CmEvent& event, Time now);
  void on_rejected(Connection& connection, const CmEvent& event, Time now);
  bool recognise(Flow& flow, const wire::Answer& answer);
  void on_absent(Flow& flow, bool everywhere);
  void on_silence(Flow& flow, Time now);
  void note_live_host(const Ip& address, Time now);
  void give_up(Flow& flow, const char* why);
  Flow& abandon_attempt(Connection& connection);
  [[gnu::noinline]] void mark_open(Connection& connection, Time now);

  // accepting.cpp
  void on_request(const CmEvent& event, Time now);
  wire::Answer judge(const Connection& request, Receiver*& target);
  bool is_redundant(const Connection& request);
  void accept(Connection& request, Time now);
  void reject(Connection& request, const wire::Answer& answer);

  // places.cpp
  void bind(Flow& flow, Connection& connection);
  void unbind(Flow& flow);
  void wait_for_connection(Flow& flow);
  Connection* shared_with(uint64_t pool, const Route& route);
  bool try_to_join(Flow& flow);
  void grant_places(Time now);
  bool take_place(const Connection* request);
  void make_room(uint32_t wanted, const Connection* oldest_request, Time now);
  [[gnu::noinline]] void begin_closing(Connection& connection);

  // upkeep.cpp
  [[gnu::noinline]] void break_connection(Connection& connection, const char* why);
  void watch_connection(Connection& connection, Time now);
  void watch_open(Connection& connection, Time now);
  void watch_flow(Flow& flow, Time now);
  void take_apart(Connection& connection);
  void take_apart_if(const std::function<bool(const Connection&)>& doomed);

  // linger.cpp
  template <typename Owes>
  void wait_while(Owes owes);
  bool owes_acks(bool& asked);
  void enlist();
  void delist();

  const uint64_t id_;
  const uint8_t depth_;
  std::shared_ptr<Quota> quota_;
  std::atomic<bool> asked_for_room_{false};
  std::minstd_rand random_;
  uint64_t next_flow_id_;

  Owned<ibv_pd> pd_;
  ibv_cq* plain_cq_ = nullptr;
  std::optional<CmChannel> cm_;
  std::optional<Listeners> listeners_;
  std::vector<std::unique_ptr<Connection>> connections_;  // With gaps; a wr_id holds the index.
  std::unordered_map<uint64_t, Receiver*> receivers_;     // By service and number.
  List<Sender, Registered> senders_;
  List<Flow, Active> flows_;
  List<Flow, Queued> waiting_;
  List<Connection, Busy> busy_;
  List<Sender, Unsettled> unsettled_;
  List<Binding, Starved> starved_;
  List<Inflow, Unbound> unbound_;  // Oldest first.
  size_t inflow_count_ = 0;

  List<Flow, Queued> plain_ready_;
  std::array<PlainSend, kMostPlainSends> plain_sends_{};
  std::vector<uint32_t> free_plain_sends_;

  Harvest nobody_;
  Harvest* harvest_ = &nobody_;
  List<Connection, Postponed> postponed_;  // Their acks wait for a reply to ride on.
  int polls_left_ = 0;
  bool has_more_lanes_ = false;
  bool draining_ = false;
  bool enlisted_ = false;  // Guarded by the list of open pools.
  bool warned_of_protocol_ = false;
  bool warned_of_peer_ = false;
  bool in_background_ = false;
  Time next_due_ = kNever;
  Clock::duration handshake_time_{};
};

inline uint64_t receiver_key(wire::Service service, uint32_t number) {
  return uint64_t{static_cast<uint8_t>(service)} << 32 | number;
}

}  // namespace verbshim
