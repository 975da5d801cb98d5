// The short ways for a run of ordinary small messages, into a frame and out of one. Each takes what
// it can and leaves the rest to sending.cpp and receiving.cpp.
#include "emul/pool/pool.h"
#include "emul/srq/receive_run.h"

namespace verbshim {

bool Pool::write_run(Flow& flow, wire::Writer& writer) {
  const uint32_t most = flow.window - std::min(flow.window, flow.in_flight);
  const uint16_t channel = flow.channel;
  std::byte* const start = writer.next();
  std::byte* const end = start + writer.room();
  std::byte* next = start;
  Window source;
  Request* last = nullptr;
  uint32_t count = 0;
  for (Request* request = flow.unsent.front(); request != nullptr && count != most;
       last = std::exchange(request, request->next), ++count) {
    const ibv_sge& sge = *request->sges;
    const uint64_t length = sge.length;
    if (!request->is_ordinary || next + sizeof(wire::Message) + length > end) break;
    const std::byte* from = request->inline_data;
    if (!request->is_inline) {
      if (source.key != sge.lkey) {
        source = host_.regions.window(sge.lkey, flow.sender.pd_handle, false);
        if (source.key != sge.lkey) break;
      }
      const uint64_t offset = sge.addr - source.iova;
      if (offset > source.length || length > source.length - offset) break;
      from = source.base + offset;
    }
    request->is_ordinary = false;
    request->transmitted = true;
    memcpy(next, &request->record, sizeof(wire::Message));
    memcpy(next + offsetof(wire::Message, channel), &channel, sizeof(channel));
    next = static_cast<std::byte*>(memcpy(next + sizeof(wire::Message), from, length)) + length;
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
    std::byte* to = run.take(wc.byte_len, wc.wr_id);
    if (to == nullptr) break;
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
