// From a flow's requests to frames and device operations.
#include <algorithm>

#include "emul/pool/pool.h"

namespace verbshim {
namespace {

using wire::FrameHeader;

// Offers go out in batches, since each frame of them costs a frame of grants.
constexpr uint32_t kOffersBeforeRefill = wire::kMostOffers / 2;

unsigned access_needed(ibv_wr_opcode opcode) {
  switch (opcode) {
    case IBV_WR_RDMA_READ:
      return IBV_ACCESS_REMOTE_READ;
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
      return IBV_ACCESS_REMOTE_WRITE;
    default:
      return IBV_ACCESS_REMOTE_ATOMIC;
  }
}

// The peer admits RDMA when a connection is made, for one Q_Key. It may have granted more since.
bool needs_new_answer(const Connection& connection, const Request& request) {
  return (request.traits & (Request::kOperation | Request::kFailed)) == Request::kOperation &&
         (request.record.qkey != connection.hello.qkey ||
          ((connection.access & access_needed(request.opcode)) == 0 && !connection.just_asked));
}

bool is_drained(const Connection& connection) {
  return connection.operations == 0 &&
         std::ranges::none_of(connection.channels, [](const Flow* flow) {
           return flow != nullptr && flow->under_way();
         });
}

}  // namespace

Flow& Pool::flow_to(Sender& sender, const Destination& destination, uint32_t number) {
  const PeerKey key{destination.route.remote, number};
  Peer& peer = sender.peers[key];
  if (peer.flow_id == 0) peer.flow_id = next_flow_id_++;
  if (!peer.flow) {
    peer.flow = std::make_unique<Flow>(sender, peer, key, destination);
    flows_.push_back(*peer.flow);
  }
  return *(sender.last_flow = peer.flow.get());
}

void Pool::find_way(Flow& flow) {
  flow.used = true;
  if (flow.state == Flow::State::plain) return plain_ready_.push_back(flow);
  if (flow.state != Flow::State::idle || flow.unsent.empty()) return;
  if (flow.destination.refusal != nullptr) return give_up(flow, flow.destination.refusal);
  if (!try_to_join(flow)) wait_for_connection(flow);
}

void Pool::transmit_now(bool with_postponed) {
  // Retiring requests may release others, and sending may fail some.
  do {
    while (!busy_.empty()) pump(busy_.pop_front(), with_postponed);
    if (!plain_ready_.empty()) send_plain();
    if (unsettled_.empty()) return;
    Sender& sender = unsettled_.pop_front();
    const ibv_wc_status error =
        sender.queue.retire(sender.number, *harvest_, sender.stops_on_error);
    if (sender.stops_on_error) sender.retired(error);
  } while (true);
}

void Pool::pump(Connection& connection, bool with_postponed) {
  // RDMA needs neither a frame nor a credit.
  if (connection.direct && !connection.ready.empty() && connection.is_open() &&
      !next_message(connection.ready.front()) && !connection.ready.empty()) {
    connection.ready.pop_front();
  }
  while (connection.is_open()) {
    const bool granted = !connection.grants.empty();
    if (granted && connection.grants.front().position == connection.position()) {
      if (send_granted(connection)) continue;
      return;
    }
    if (connection.closing()) [[unlikely]] {
      if (is_drained(connection)) connection.flags |= FrameHeader::kDrained;
      if ((connection.flags_sent & connection.peer_flags & FrameHeader::kDrained) != 0 &&
          connection.all_frames_done()) {
        return break_connection(connection, nullptr);
      }
    }
    const bool has_data = !connection.ready.empty() && (granted || wants_data(connection));
    // An empty frame also uses up a receive that stands in front of a granted one.
    const bool urgent = granted || must_speak(connection);
    if (!has_data && !urgent && !(with_postponed && !connection.owing.empty())) break;
    const uint32_t credits = connection.credits() - connection.grants.size();
    if (!connection.has_free_frame() || credits == 0 ||
        (credits == 1 && !granted && !connection.may_spend_last_credit())) {
      return;
    }

    wire::Writer writer(connection.next_frame());
    if (!connection.owing.empty() || connection.grants_unsent != 0) write_acks(connection, writer);
    const uint64_t sent_before = counters_.messages_sent.own();
    if (has_data && write_flows(connection, writer)) {
      count_data_frame(connection, counters_.messages_sent.own() - sent_before);
    }
    if (!connection.is_open()) return;
    if (writer.empty() && !urgent) {
      if (has_data) continue;
      break;
    }
    if (!connection.send_frame(writer.size())) {
      return break_connection(connection, "the device refused a send");
    }
    if (connection.ready.empty() && !granted && !connection.must_send && !connection.closing())
      break;
  }
  if (connection.owing.empty()) {
    List<Connection, Postponed>::remove(connection);
  } else if (!with_postponed && connection.is_open()) {
    postpone(connection);
  }
}

bool Pool::send_granted(Connection& connection) {
  if (connection.operations == Connection::kMostOperations) return false;
  const Flow* flow = connection.channels.front();
  Request* request = flow != nullptr ? flow->messages.front() : nullptr;
  while (request != nullptr && request->sequence != connection.grants.front().sequence) {
    request = request->next;
  }
  if (request == nullptr || request->record.kind != wire::Kind::offer) {
    break_connection(connection, "the peer granted what was not offered");
    return false;
  }
  ibv_send_wr wr{};
  wr.sg_list = request->sges;
  wr.num_sge = request->sge_count;
  wr.opcode = IBV_WR_SEND;
  connection.grants.pop_front();
  if (connection.post(wr, Connection::Work::payload)) return true;
  break_connection(connection, "the device refused a send");
  return false;
}

void Pool::write_acks(Connection& connection, wire::Writer& writer) {
  // The header's count of receives covers these, so they cannot wait for another frame.
  for (; connection.grants_unsent != 0; --connection.grants_unsent) {
    const Landing& landing =
        connection.landings[connection.landings.size() - connection.grants_unsent];
    writer.write(wire::Grant{wire::Kind::grant, 0, landing.position, landing.sequence});
  }
  while (!connection.owing.empty() && writer.room() >= sizeof(wire::Ack)) {
    Binding& binding = connection.owing.pop_front();
    wire::Ack ack{wire::Kind::ack, wire::Verdict::ok, binding.channel,
                  binding.inflow != nullptr ? binding.inflow->expected : binding.next,
                  binding.window};
    // A stop acknowledges all that came before it, so it waits for the landings.
    if (binding.stop != wire::Verdict::ok && !binding.stop_sent && connection.landings.empty()) {
      binding.stop_sent = true;
      ack.verdict = binding.stop;
      ack.window = binding.admission.rnr_timer;
      const bool consumed =
          binding.stop == wire::Verdict::too_long || binding.stop == wire::Verdict::bad_memory;
      if (consumed && binding.inflow != nullptr) binding.inflow->refused = binding.stop;
      if (binding.resume) connection.owing.push_back(binding);
    }
    writer.write(ack);
  }
}

// Returns whether the frame got a message or an offer.
bool Pool::write_flows(Connection& connection, wire::Writer& writer) {
  bool wrote = false;
  while (!connection.ready.empty()) {
    Flow& flow = connection.ready.pop_front();
    if (write_messages(flow, writer, wrote)) continue;
    // The frame is full, and the next one begins with another flow.
    connection.ready.push_back(flow);
    connection.backlog -= std::min(connection.backlog, writer.size());
    return wrote;
  }
  connection.backlog = 0;
  return wrote;
}

// Returns false if the flow has more than the frame holds.
inline bool Pool::write_messages(Flow& flow, wire::Writer& writer, bool& wrote) {
  const bool shared = !flow.connection->direct;
  if (flow.paused || flow.connection->closing()) return true;
  if (shared && !flow.needs_open && !flow.offers_only) [[likely]] {
    if (write_run(flow, writer)) wrote = true;
  } else if (flow.offers > kOffersBeforeRefill) {
    return true;
  }
  while (!flow.unsent.empty()) {
    const bool is_simple = flow.unsent.front()->traits == 0 && shared && !flow.offers_only;
    const auto kind = is_simple ? wire::Kind::message : next_message(flow);
    if (!kind || flow.in_flight >= flow.window) return true;
    Request* request = flow.unsent.front();
    wire::Message record = request->record;
    record.kind = *kind;
    const uint32_t bytes = record.payload_bytes();
    if (writer.room() < sizeof(wire::Open) + sizeof(record) + bytes) return false;
    if (flow.needs_open) [[unlikely]] {
      write_open(flow, writer);
    }
    if (bytes != 0 && !copy_payload(flow.sender, *request, writer.next() + sizeof(record)))
        [[unlikely]] {
      request->is_ordinary = false;
      request->traits |= Request::kFailed;
      request->status = IBV_WC_LOC_PROT_ERR;
      continue;
    }
    request->is_ordinary = false;
    request->record.kind = *kind;
    record.channel = flow.channel;
    writer.write(record);
    writer.skip(bytes);
    wrote = true;
    (std::exchange(request->transmitted, true) ? counters_.resends : counters_.messages_sent).add();
    counters_.bytes_copied.add(bytes);
    if (record.kind == wire::Kind::offer) ++flow.offers;
    ++flow.in_flight;
    flow.messages.push_back(flow.unsent.pop_front());
  }
  return true;
}

void Pool::write_open(Flow& flow, wire::Writer& writer) {
  const Sender& sender = flow.sender;
  writer.write(wire::Open{.kind = wire::Kind::open,
                          .service = sender.service,
                          .channel = flow.channel,
                          .sequence = flow.unsent.front()->sequence,
                          .flow = flow.peer.flow_id,
                          .source_incarnation = sender.incarnation,
                          .target_incarnation = flow.peer.incarnation,
                          .source = sender.number,
                          .target = flow.key.number,
                          .via = sender.via,
                          .reserved = 0});
  flow.needs_open = false;
}

// Deals with whatever stands before the flow's next message, and says how that is to be sent,
// unless it must wait.
std::optional<wire::Kind> Pool::next_message(Flow& flow) {
  while (flow.state == Flow::State::open && !flow.unsent.empty()) {
    Connection& connection = *flow.connection;
    if (flow.paused || flow.holding || connection.closing() || !connection.is_open()) break;
    Request& request = *flow.unsent.front();
    const bool moves =
        connection.direct ? needs_new_answer(connection, request) : flow.needs_direct();
    // An Open, which follows a failure or a move, must not overtake a message that may be refused.
    if ((moves || (request.traits & (Request::kFailed | Request::kFenced)) != 0) &&
        flow.under_way()) {
      break;
    }
    if ((request.traits & Request::kFailed) != 0) {
      fail_front(flow, request.status);
    } else if (moves) {
      if (connection.direct) begin_closing(connection);
      unbind(flow);
      wait_for_connection(flow);
    } else if ((request.traits & Request::kOperation) != 0) {
      // Nor must RDMA.
      if (!flow.messages.empty() || connection.operations == Connection::kMostOperations) break;
      post_operation(flow);
    } else if ((request.record.flags & wire::Message::kWritten) != 0) {
      if (flow.offers == 0) return wire::Kind::message;
      break;
    } else if ((request.traits & Request::kLarge) == 0 && flow.offers == 0 && !flow.offers_only) {
      return wire::Kind::message;
    } else if (flow.offers == wire::kMostOffers) {
      break;
    } else if (const ibv_wc_status status = expose(flow.sender, request);
               status != IBV_WC_SUCCESS) {
      request.traits |= Request::kFailed;
      request.status = status;
    } else {
      // Behind an offer a small message is offered too, which keeps the order.
      return wire::Kind::offer;
    }
  }
  return std::nullopt;
}

inline bool Pool::copy_payload(const Sender& sender, const Request& request, std::byte* to) const {
  if (request.is_inline) {
    memcpy(to, request.inline_data, request.record.length);
    return true;
  }
  for (const ibv_sge& sge : std::span(request.sges, request.sge_count)) {
    const std::byte* from = host_.regions.locate<false>(sge, sge.length, sender.pd_handle);
    if (from == nullptr) return false;
    memcpy(to, from, sge.length);
    to += sge.length;
  }
  return true;
}

// Readies a request for the device, and catches what would put the queue pair in error.
ibv_wc_status Pool::expose(Sender& sender, Request& request) {
  if (request.record.length == 0) request.sge_count = 0;
  if (request.is_inline) {
    try {
      sender.queue.expose_inline(request, host_.device, sender.pd);
      return IBV_WC_SUCCESS;
    } catch (const std::exception&) {
      return IBV_WC_LOC_QP_OP_ERR;
    }
  }
  const bool writes = (request.traits & Request::kOperation) != 0 &&
                      access_needed(request.opcode) != IBV_ACCESS_REMOTE_WRITE;
  for (const ibv_sge& sge : std::span(request.sges, request.sge_count)) {
    if (!host_.regions.admits(sge, sge.length, sender.pd_handle, writes))
      return IBV_WC_LOC_PROT_ERR;
  }
  return IBV_WC_SUCCESS;
}

void Pool::post_operation(Flow& flow) {
  Connection& connection = *flow.connection;
  Request& request = *flow.unsent.front();
  const unsigned needed = access_needed(request.opcode);
  connection.just_asked = false;
  // Some devices ignore a queue pair's access flags, so the peer's are checked here as well.
  request.status = (connection.access & needed) != 0               ? expose(flow.sender, request)
                   : connection.access == wire::Answer::kWrongQkey ? IBV_WC_REM_INV_RD_REQ_ERR
                                                                   : IBV_WC_REM_ACCESS_ERR;
  if (request.status != IBV_WC_SUCCESS) {
    request.traits |= Request::kFailed;
    return;
  }
  ibv_send_wr wr{};
  wr.sg_list = request.sges;
  wr.num_sge = request.sge_count;
  wr.opcode = needed == IBV_ACCESS_REMOTE_WRITE ? IBV_WR_RDMA_WRITE : request.opcode;
  if (needed == IBV_ACCESS_REMOTE_ATOMIC) {
    wr.wr.atomic = {request.remote_address, request.compare_add, request.swap, request.rkey};
  } else {
    wr.wr.rdma = {request.remote_address, request.rkey};
  }
  if (!connection.post(wr, Connection::Work::operation)) {
    // It may be this request that the device dislikes, so it is not tried again.
    request.traits |= Request::kFailed;
    request.status = IBV_WC_LOC_QP_OP_ERR;
    return;
  }
  counters_.messages_sent.add();
  flow.holding = request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  flow.operations.push_back(flow.unsent.pop_front());
}

// Nothing is under way, so the next Open can skip the request's number.
void Pool::fail_front(Flow& flow, ibv_wc_status status) {
  finish(flow.sender, flow.unsent.pop_front(), status);
  flow.needs_open = true;
  if (flow.sender.stops_on_error) fail_flow(flow, IBV_WC_WR_FLUSH_ERR);
}

}  // namespace verbshim
