// The short ways for a run of ordinary small messages, into a frame and out of one. Each takes what
// it can and leaves the rest to sending.cpp and receiving.cpp.
#include "emul/pool/pool.h"
#include "emul/srq/receive_run.h"

namespace verbshim {
namespace {

// Returns the end of what it wrote.
[[gnu::always_inline]] inline std::byte* write_message(Request& request, uint16_t channel,
                                                       const std::byte* payload, std::byte* to) {
  const size_t length = request.record.length;
  request.is_ordinary = false;
  request.transmitted = true;
  memcpy(to, &request.record, sizeof(wire::Message));
  memcpy(to + offsetof(wire::Message, channel), &channel, sizeof(channel));
  return static_cast<std::byte*>(memcpy(to + sizeof(wire::Message), payload, length)) + length;
}

}  // namespace

// Returns null unless the request is ordinary and the CPU may read its payload.
[[gnu::always_inline]] inline const std::byte* Pool::payload_of(const Sender& sender,
                                                                const Request& request) {
  if (!request.is_ordinary) return nullptr;
  if (request.is_inline) return request.inline_data;
  const ibv_sge& sge = *request.sges;
  Window& window = gate_.window;
  // Senders in different protection domains share the pool's window.
  const uint64_t key = uint64_t{sender.pd_handle} << 32 | sge.lkey;
  if (window.key != key) [[unlikely]] {
    window = host_.regions.window(sge.lkey, sender.pd_handle, false);
    if (window.key == Window::kNoKey) return nullptr;
    window.key = key;
  }
  return window.covers(sge.addr, sge.length) ? window.at(sge.addr) : nullptr;
}

// A message with nothing before it needs no place in any queue: it gets a frame at once.
[[gnu::flatten]] bool Pool::send_alone(Flow& flow, Request& request) {
  if (flow.state != Flow::State::open || flow.needs_open || flow.paused || flow.offers_only ||
      flow.in_flight >= flow.window) {
    return false;
  }
  Connection& connection = *flow.connection;
  if (!connection.is_open() || connection.direct || connection.flags != 0 ||
      !connection.ready.empty() || !wants_data(connection) || !connection.has_free_frame() ||
      connection.credits() <= 1) {
    return false;
  }
  const std::byte* payload = payload_of(flow.sender, request);
  if (payload == nullptr) return false;

  flow.messages.push_back(request);
  ++flow.in_flight;
  count_data_frame(connection, 1);
  connection.backlog = 0;
  counters_.messages_sent.add();
  counters_.bytes_copied.add(request.record.length);
  wire::Writer writer(connection.next_frame());
  writer.skip(write_message(request, flow.channel, payload, writer.next()) - writer.next());
  if (!connection.owing.empty()) {
    write_acks(connection, writer);
    List<Connection, Postponed>::remove(connection);
    review_chores();
  }
  if (!connection.send_frame(writer.size())) [[unlikely]] {
    break_connection(connection, "the device refused a send");
  } else if (connection.must_send) [[unlikely]] {
    busy_.push_back(connection);
  }
  return true;
}

bool Pool::write_run(Flow& flow, wire::Writer& writer) {
  const uint32_t most = flow.window - std::min(flow.window, flow.in_flight);
  const uint16_t channel = flow.channel;
  const Sender& sender = flow.sender;
  std::byte* const start = writer.next();
  std::byte* const end = start + writer.room();
  std::byte* next = start;
  Request* last = nullptr;
  uint32_t count = 0;
  for (Request* request = flow.unsent.front(); request != nullptr && count != most;
       last = std::exchange(request, request->next), ++count) {
    const std::byte* payload = payload_of(sender, *request);
    if (payload == nullptr || next + sizeof(wire::Message) + request->record.length > end) break;
    next = write_message(*request, channel, payload, next);
  }
  if (count == 0) return false;
  flow.messages.take_from(flow.unsent, *last);
  flow.in_flight += count;
  writer.skip(next - start);
  counters_.messages_sent.add(count);
  counters_.bytes_copied.add(next - start - count * sizeof(wire::Message));
  return true;
}

bool Pool::deliver_run(Connection& connection, wire::Reader& reader) {
  wire::Message message{};
  if (!reader.look(message) || message.flags != 0 || connection.direct ||
      message.channel >= connection.bindings.size()) {
    return false;
  }
  Binding* binding = connection.bindings[message.channel].get();
  if (binding == nullptr || binding->stop != wire::Verdict::ok ||
      binding->next != binding->inflow->expected || message.qkey != binding->admission.qkey ||
      binding->admission.guard->load(std::memory_order_relaxed) != binding->admission.seen) {
    return false;
  }

  const wire::Message first = message;
  CompletionQueue& cq = binding->receiver->cq;
  Harvest& harvest = *harvest_;
  const uint32_t header = binding->completion.byte_len;
  ibv_wc wc = binding->completion;
  wire::Reader rest = reader;
  uint32_t count = 0;
  ReceiveQueue::Run run(binding->receiver->queue);
  do {
    const size_t length = message.length;
    if (sizeof(message) + length > rest.left()) break;
    wc.byte_len = static_cast<uint32_t>(header + length);
    std::byte* to = nullptr;
    if (!run.take(wc.byte_len, wc.wr_id, to)) break;
    if (header != 0) memcpy(to, connection.grh.data(), kGrhBytes);
    memcpy(to + header, rest.skip(sizeof(message) + length) + sizeof(message), length);
    cq.emit(harvest, wc, Solicited::no);
    ++count;
  } while (rest.look(message) && message.follows(first));
  if (count == 0) return false;

  counters_.messages_received.add(count);
  counters_.bytes_copied.add(reader.left() - rest.left() - count * sizeof(message));
  reader = rest;
  binding->inflow->expected = binding->next += count;
  binding->window = run.left();
  connection.owing.push_back(*binding);
  return true;
}

}  // namespace verbshim
