// Sends that go out as plain UD: multicast, and those to peers without RD.
#include "emul/pool/pool.h"

namespace verbshim {

void Pool::go_plain(Flow& flow) {
  try {
    // The program may destroy its own address handle while a request still waits here.
    if (!flow.plain_ah)
      flow.plain_ah = host_.device.create_ah(flow.sender.pd, flow.destination.attr);
  } catch (const std::exception&) {
    return fail_flow(flow, IBV_WC_LOC_QP_OP_ERR);
  }
  List<Flow, Queued>::remove(flow);
  flow.state = Flow::State::plain;
  flow.deadline = kNever;
  flow.absent_ports = flow.silences = 0;
  plain_ready_.push_back(flow);
  call_background();
}

void Pool::send_plain() {
  while (!plain_ready_.empty() && !free_plain_sends_.empty()) {
    Flow& flow = plain_ready_.pop_front();
    Sender& sender = flow.sender;
    if (flow.unsent.empty()) continue;
    if (sender.plain_room == 0) {
      // Its next completion puts it back.
      sender.plain_blocked.push_back(flow);
      continue;
    }
    Request& request = flow.unsent.pop_front();
    if (!flow.unsent.empty()) plain_ready_.push_back(flow);

    ibv_wc_status status = request.status;
    if ((request.traits & Request::kOperation) != 0) {
      status = IBV_WC_REM_INV_REQ_ERR;
    } else if (request.record.length > sender.plain_mtu) {
      status = IBV_WC_LOC_LEN_ERR;
    } else if (status == IBV_WC_SUCCESS) {
      status = expose(sender, request);
    }
    const uint32_t place = free_plain_sends_.back();
    ibv_send_wr wr{};
    ibv_send_wr* bad = nullptr;
    wr.wr_id = Connection::wr_id(place, Connection::Work::plain);
    wr.sg_list = request.sges;
    wr.num_sge = request.sge_count;
    wr.opcode = request.opcode;
    wr.send_flags = IBV_SEND_SIGNALED;
    if ((request.record.flags & wire::Message::kSolicited) != 0)
      wr.send_flags |= IBV_SEND_SOLICITED;
    wr.imm_data = request.record.immediate;
    wr.wr.ud = {flow.plain_ah.get(), flow.key.number, request.record.qkey};
    if (status == IBV_WC_SUCCESS && host_.device.ops.post_send(sender.plain_qp, &wr, &bad) != 0) {
      status = IBV_WC_LOC_QP_OP_ERR;
    }
    if (status != IBV_WC_SUCCESS) {
      finish(sender, request, status);
      continue;
    }
    free_plain_sends_.pop_back();
    plain_sends_[place] = {&flow, &sender};
    --sender.plain_room;
    flow.operations.push_back(request);
    counters_.messages_sent.add();
  }
}

void Pool::on_plain_done(const ibv_wc& wc) {
  const auto place = static_cast<uint32_t>(wc.wr_id >> 32);
  const PlainSend send = std::exchange(plain_sends_[place], {});
  if (send.sender == nullptr) return;
  free_plain_sends_.push_back(place);
  ++send.sender->plain_room;
  while (!send.sender->plain_blocked.empty()) {
    plain_ready_.push_back(send.sender->plain_blocked.pop_front());
  }
  if (send.flow != nullptr && !send.flow->operations.empty()) {
    finish(*send.sender, send.flow->operations.pop_front(), wc.status);
  }
}

void Pool::forget_plain_sends(const Sender& sender) {
  drain();
  for (uint32_t place = 0; place < kMostPlainSends; ++place) {
    if (plain_sends_[place].sender != &sender) continue;
    ++std::exchange(plain_sends_[place], {}).sender->plain_room;
    free_plain_sends_.push_back(place);
  }
}

}  // namespace verbshim
