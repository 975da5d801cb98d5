// From frames to the program's receives. Everything that a frame says is checked before it is used.
#include "emul/log.h"
#include "emul/pool/pool.h"

namespace verbshim {
namespace {

using namespace std::chrono_literals;
using wire::FrameHeader;
using wire::Verdict;
using Outcome = ReceiveQueue::Outcome;

// Twice as long as a sender goes on resending what may have arrived.
constexpr auto kInflowLifetime = 30min;
constexpr size_t kMostInflows = 1 << 18;

uint32_t seconds_now() {
  return static_cast<uint32_t>(
      std::chrono::duration_cast<std::chrono::seconds>(Clock::now().time_since_epoch()).count());
}

}  // namespace

class Pool::Frame {
 public:
  Frame(Pool& pool, Connection& connection) : pool_(pool), connection_(connection) {}

  bool has_data = false;

  bool on(const wire::Message& message, std::span<const std::byte> payload) {
    has_data = true;
    return pool_.on_message(connection_, message, payload);
  }
  bool take_run(wire::Reader& reader) {
    has_data = true;
    return pool_.deliver_run(connection_, reader);
  }
  bool on(const wire::Ack& ack) { return pool_.on_ack(connection_, ack); }
  bool on(const wire::Open& open) { return pool_.on_open(connection_, open); }
  bool on(const wire::Grant& grant) { return on_grant(connection_, grant); }

 private:
  Pool& pool_;
  Connection& connection_;
};

// Usually there is only an ack to send, and that waits for a reply to ride on.
inline void Pool::answer(Connection& connection) {
  if (connection.direct || connection.closing() || !connection.ready.empty() ||
      must_speak(connection)) {
    busy_.push_back(connection);
  } else if (!connection.owing.empty()) {
    postpone(connection);
  }
}

void Pool::on_receive(Connection& connection, const ibv_wc& wc) {
  if (connection.distrusted) return;
  if (connection.state == Connection::State::accepted) mark_open(connection, Clock::now());
  connection.heard = true;

  bool sound = wc.opcode == IBV_WC_RECV;
  if (sound && connection.landing_is_next()) {
    sound = on_landing(connection, wc);
  } else if (sound) {
    wire::Reader reader({connection.take_frame(), std::min(wc.byte_len, wire::kFrameBytes)});
    FrameHeader header{};
    Frame frame(*this, connection);
    try {
      sound = reader.read(header) && connection.take_credit(header.posted) &&
              wire::for_each_record(reader, frame);
    } catch (const std::exception&) {
      // Out of memory. The peer sends it all again on another connection.
      connection.distrusted = true;
      return break_connection(connection, "there was no memory for a flow");
    }
    connection.data_answered = header.data_seen;
    if (frame.has_data) {
      ++connection.data_seen;
      ++connection.data_unanswered;
      connection.carried = true;
    }
    if (header.flags != 0) [[unlikely]] {
      connection.peer_flags |= header.flags;
      if ((header.flags & FrameHeader::kPing) != 0) connection.must_send = true;
      if ((header.flags & FrameHeader::kClosing) != 0) begin_closing(connection);
    }
    if (sound && connection.is_open() &&
        !(connection.direct ? connection.replenish() : connection.post_frame_receive())) {
      break_connection(connection, "the device refused a receive");
    }
  }
  sound ? answer(connection) : distrust(connection);
}

void Pool::distrust(Connection& connection) {
  connection.distrusted = true;
  if (connection.is_open()) {
    log(std::exchange(warned_of_protocol_, true) ? LogLevel::info : LogLevel::warn,
        "%s: %s broke the protocol, and was disconnected", host_.device.name(),
        connection.route.remote.text().c_str());
  }
  break_connection(connection, nullptr);
}

bool Pool::on_message(Connection& connection, const wire::Message& message,
                      std::span<const std::byte> payload) {
  if (message.channel >= connection.bindings.size()) return false;
  Binding* found = connection.bindings[message.channel].get();
  if (found == nullptr) return false;
  Binding& binding = *found;
  if (binding.stop != Verdict::ok) return true;
  const uint32_t sequence = binding.next++;
  const Admission& admission = binding.admission;
  if (sequence != binding.inflow->expected || message.qkey != admission.qkey ||
      admission.guard->load(std::memory_order_relaxed) != admission.seen) [[unlikely]] {
    if (!admits(binding, message, sequence)) return true;
  }

  Receiver& receiver = *binding.receiver;
  const bool with_grh = receiver.service == wire::Service::rd;
  ibv_wc wc = binding.completion;
  wc.byte_len += message.length;
  ReceiveQueue::Arrival arrival{receiver.cq, wc, with_grh ? connection.grh.data() : nullptr,
                                Solicited::no};
  if (message.flags != 0) [[unlikely]] {
    if ((message.flags & wire::Message::kSolicited) != 0) arrival.solicited = Solicited::yes;
    if ((message.flags & wire::Message::kImmediate) != 0) {
      wc.wc_flags |= IBV_WC_WITH_IMM;
      wc.imm_data = message.immediate;
    }
    if ((message.flags & wire::Message::kWritten) != 0) {
      if (message.kind == wire::Kind::offer) return false;
      wc.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
      wc.byte_len = message.length;
      wc.wc_flags &= ~IBV_WC_GRH;
      arrival.grh = nullptr;
    }
  }
  if (message.kind == wire::Kind::offer) return on_offer(binding, message, arrival, sequence);
  if (!connection.landings.empty()) return false;

  connection.taking_offers = false;
  const Outcome outcome =
      receiver.queue.deliver(arrival, payload, *this, *harvest_, binding.window);
  if (outcome != Outcome::done) [[unlikely]] {
    refuse(binding, outcome);
    return true;
  }
  ++binding.inflow->expected;
  counters_.messages_received.add();
  counters_.bytes_copied.add(payload.size());
  connection.owing.push_back(binding);
  return true;
}

bool Pool::admits(Binding& binding, const wire::Message& message, uint32_t sequence) {
  if (wire::precedes(sequence, binding.inflow->expected)) {
    binding.connection->owing.push_back(binding);  // It arrived before; only its ack was lost.
    return false;
  }
  Admission& admission = binding.admission;
  if (admission.guard->load(std::memory_order_relaxed) != admission.seen) {
    admission = binding.receiver->admit(binding.via, binding.completion.src_qp);
  }
  if (admission.verdict != Verdict::ok) {
    refuse(binding, admission.verdict);
  } else if (message.qkey != admission.qkey) {
    refuse(binding, Verdict::wrong_qkey);
  }
  return binding.stop == Verdict::ok;
}

bool Pool::on_offer(Binding& binding, const wire::Message& offer,
                    const ReceiveQueue::Arrival& arrival, uint32_t sequence) {
  Connection& connection = *binding.connection;
  if (connection.target == nullptr || connection.landings.full()) return false;
  if (!connection.is_open()) {
    binding.stop = Verdict::busy;
    return true;
  }
  ReceiveQueue& queue = binding.receiver->queue;
  Landing& landing = connection.landings.spare();
  Loan target;  // NOLINT(cppcoreguidelines-pro-type-member-init): an output.
  const Outcome outcome =
      queue.borrow(arrival, offer.length, *this, *harvest_, landing.original, target);
  if (outcome != Outcome::done) {
    refuse(binding, outcome);
    return true;
  }
  arrival.wc.wr_id = landing.original.receive.wr_id;
  if (target.receive.sge_count > connection.max_recv_sge()) {
    arrival.wc = failed_completion(arrival.wc.wr_id, IBV_WC_LOC_QP_OP_ERR, arrival.wc.qp_num);
    queue.settle(arrival, *harvest_);
    refuse(binding, Outcome::bad_memory);
    return true;
  }
  if (!connection.post_landing(target, landing.position)) {
    queue.give_back(landing.original);
    binding.stop = Verdict::busy;
    break_connection(connection, "the device refused a receive");
    return true;
  }
  landing.binding = &binding;
  landing.completion = arrival.wc;
  landing.sequence = sequence;
  landing.length = offer.length;
  landing.solicited = arrival.solicited;
  connection.landings.grow();
  ++connection.grants_unsent;
  connection.taking_offers = true;
  connection.must_send = true;
  return true;
}

bool Pool::on_landing(Connection& connection, const ibv_wc& wc) {
  Landing& landing = connection.landings.front();
  if (wc.byte_len != landing.length || connection.grants_unsent == connection.landings.size()) {
    return false;
  }
  Binding& binding = *landing.binding;
  ReceiveQueue& queue = binding.receiver->queue;
  if (landing.sequence == binding.inflow->expected) {
    ++binding.inflow->expected;
    counters_.messages_received.add();
    const uint32_t left = queue.settle(
        {binding.receiver->cq, landing.completion, nullptr, landing.solicited}, *harvest_);
    binding.window = left + connection.landings.size() - 1;
  } else {
    queue.give_back(landing.original);
  }
  connection.landings.pop_front();
  connection.count_landing();
  connection.carried = true;
  connection.owing.push_back(binding);
  // The sender refills its offers by halves.
  if (connection.landings.size() % (wire::kMostOffers / 2) == 0) connection.must_send = true;
  return true;
}

bool Pool::on_open(Connection& connection, const wire::Open& open) {
  if (open.channel >= (connection.direct ? 1 : wire::kMostChannels) ||
      !connection.landings.empty() || (connection.direct && connection.active)) {
    return false;
  }
  if (open.channel >= connection.bindings.size()) connection.bindings.resize(open.channel + 1);
  std::unique_ptr<Binding>& place = connection.bindings[open.channel];
  if (!place) place = std::make_unique<Binding>();
  Binding& binding = *place;
  unbind(binding);
  List<Binding, Owing>::remove(binding);
  binding.connection = &connection;
  binding.channel = open.channel;
  binding.next = open.sequence;
  binding.via = open.via;
  binding.stop = Verdict::ok;
  binding.stop_sent = binding.resume = false;

  const auto found = receivers_.find(receiver_key(open.service, open.target));
  Receiver* receiver = found != receivers_.end() ? found->second : nullptr;
  if (receiver == nullptr || receiver->incarnation != open.target_incarnation ||
      (connection.direct && receiver != connection.target)) {
    refuse(binding, wire::absent(open.service));
    return true;
  }
  Inflow* inflow = find_inflow(*receiver, open.flow, open.sequence);
  if (inflow == nullptr || recall_landings(*inflow)) {
    refuse(binding, Verdict::busy);
    return true;
  }
  ++inflow->bindings;
  List<Inflow, Unbound>::remove(*inflow);
  binding.receiver = receiver;
  binding.inflow = inflow;
  binding.admission = receiver->admit(open.via, open.source);
  binding.completion = {};
  binding.completion.opcode = IBV_WC_RECV;
  binding.completion.qp_num = binding.admission.qp_num;
  binding.completion.src_qp = open.source;
  if (receiver->service == wire::Service::rd) {
    binding.completion.byte_len = kGrhBytes;
    binding.completion.wc_flags = IBV_WC_GRH;
  }
  if (receiver->replies != nullptr) {
    learn(*receiver->replies, {connection.route.remote, open.source}, open.source_incarnation,
          connection.peer_pool);
  }

  // The sender has given up on whatever it skips.
  if (wire::precedes(inflow->expected, open.sequence)) {
    inflow->expected = open.sequence;
    inflow->refused = Verdict::ok;
  }
  if (inflow->refused != Verdict::ok) {
    refuse(binding, inflow->refused);
  } else if (binding.admission.verdict != Verdict::ok) {
    refuse(binding, binding.admission.verdict);
  }
  return true;
}

// Breaks a connection that the flow's sender has left, if it holds receives, and says whether there
// is one. The flow waits for those, or its receives would complete out of posting order.
bool Pool::recall_landings(const Inflow& inflow) {
  if (inflow.bindings == 0) return false;
  bool found = false;
  for (const auto& other : connections_) {
    if (other && !other->landings.empty() && other->landings.front().binding->inflow == &inflow) {
      break_connection(*other, "the peer has left it");
      found = true;
    }
  }
  return found;
}

// Returns null if there is no room for another.
Inflow* Pool::find_inflow(Receiver& receiver, uint64_t id, uint32_t first) {
  if (const auto found = receiver.inflows.find(id); found != receiver.inflows.end()) {
    return &found->second;
  }
  const uint32_t now = seconds_now();
  while (!unbound_.empty() &&
         std::chrono::seconds(now - unbound_.front().unbound_at) > kInflowLifetime) {
    const Inflow& expired = unbound_.front();
    expired.receiver->inflows.erase(uint64_t{expired.id});
    --inflow_count_;
  }
  if (inflow_count_ == kMostInflows) return nullptr;
  Inflow& inflow = receiver.inflows[id];
  ++inflow_count_;
  inflow.id = id;
  inflow.receiver = &receiver;
  inflow.expected = first;
  return &inflow;
}

void Pool::unbind(Binding& binding) {
  List<Binding, Starved>::remove(binding);
  binding.receiver = nullptr;
  Inflow* inflow = std::exchange(binding.inflow, nullptr);
  if (inflow == nullptr) return;
  binding.next = inflow->expected;
  if (--inflow->bindings != 0) return;
  inflow->unbound_at = seconds_now();
  unbound_.push_back(*inflow);
}

void Pool::refuse(Binding& binding, Verdict verdict) {
  binding.stop = verdict;
  binding.connection->owing.push_back(binding);
  binding.connection->must_send = true;
  busy_.push_back(*binding.connection);
}

void Pool::refuse(Binding& binding, Outcome outcome) {
  if (outcome == Outcome::empty) {
    starved_.push_back(binding);
    refuse(binding, Verdict::no_receive);
  } else if (outcome == Outcome::out_of_reach) {
    refuse(binding, Verdict::needs_direct);
  } else {
    refuse(binding, outcome == Outcome::too_long ? Verdict::too_long : Verdict::bad_memory);
    binding.receiver->note_bad_receive(binding.via);
  }
}

void Pool::receives_posted() {
  for (Binding& binding : starved_) {
    const uint32_t available = binding.receiver->queue.available(*this);
    if (available == 0) continue;
    List<Binding, Starved>::remove(binding);
    binding.window = available;
    binding.resume = true;
    refuse(binding, binding.stop);
  }
  transmit();
}

}  // namespace verbshim
