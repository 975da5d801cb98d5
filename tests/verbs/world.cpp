#include "tests/verbs/world.h"

#include <algorithm>
#include <stdexcept>
#include <string_view>
#include <utility>

namespace verbshim::test {
namespace {

using std::to_string;

// Large enough that memory is not handed out again while an entry in it is still posted.
constexpr size_t kMemory = size_t{4} << 20;
constexpr uint64_t kSendBit = uint64_t{1} << 63;

Rig make_rig(Side side) {
  const ScopedEnv setting("VERBSHIM_SRQ", side == Side::native ? "off" : "always");
  return Rig({.memory = kMemory});
}

Mr register_inbox(Rig& rig, unsigned access) {
  return Mr(check(ibv_reg_mr(rig.device.pd(), rig.inbox.buffer().data(), kMemory, access), "reg"));
}

std::string digest(std::span<const uint8_t> bytes) {
  const std::string_view view(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  return to_string(std::hash<std::string_view>()(view) % 1'000'000'007);
}

}  // namespace

std::string join(const std::vector<std::string>& parts) {
  std::string text;
  for (const std::string& part : parts) text += part + "; ";
  return text;
}

World::World(Side side)
    : side_(side),
      rig_(make_rig(side)),
      extended_cq_(rig_.device, rig_.channel.get()),
      passing_(register_inbox(rig_, IBV_ACCESS_LOCAL_WRITE)),
      read_only_(register_inbox(rig_, 0)) {}

std::string World::create_srq(size_t srq, uint32_t depth, uint32_t sges) {
  const int destroyed = srqs_[srq] ? ibv_destroy_srq(srqs_[srq].release()) : 0;
  for (const uint64_t id : std::exchange(waiting_[srq], {})) posted_.erase(id);
  ibv_srq_init_attr init{.srq_context = nullptr, .attr = {depth, sges, 0}};
  srqs_[srq].reset(check(ibv_create_srq(rig_.device.pd(), &init), "ibv_create_srq"));
  return join({to_string(destroyed), to_string(init.attr.max_wr), to_string(init.attr.max_sge)});
}

std::string World::modify_srq(size_t srq, ibv_srq_attr attr, int mask) {
  const int result = ibv_modify_srq(srqs_[srq].get(), &attr, mask);
  check(ibv_query_srq(srqs_[srq].get(), &attr), "ibv_query_srq");
  return join({to_string(result), to_string(attr.max_wr), to_string(attr.max_sge),
               to_string(attr.srq_limit)});
}

ibv_sge World::place(const Piece& piece, Posted& posted) {
  ibv_sge sge = posted.pieces.emplace_back(rig_.inbox.take(piece.length)).sge;
  if (piece.region == Region::passing) sge.lkey = passing_->lkey;
  if (piece.region == Region::read_only) sge.lkey = read_only_->lkey;
  if (piece.region == Region::unknown) sge.lkey = ~sge.lkey;
  return sge;
}

std::string World::post(size_t srq, const std::vector<EntrySpec>& list, size_t& accepted) {
  std::vector<Posted> entries(list.size());
  std::vector<std::vector<ibv_sge>> sges(list.size());
  for (size_t i = 0; i < list.size(); ++i) {
    for (const Piece& piece : list[i]) sges[i].push_back(place(piece, entries[i]));
  }
  auto requests = chain_requests(sges, last_id_ + 1);
  ibv_recv_wr* bad = nullptr;
  const int result = ibv_post_srq_recv(srqs_[srq].get(), requests.data(), &bad);
  accepted = result == 0 ? list.size() : bad - requests.data();
  for (size_t i = 0; i < accepted; ++i) {
    posted_[++last_id_] = entries.at(i);
    waiting_[srq].push_back(last_id_);
  }
  return "error " + to_string(result) + " after " + to_string(accepted);
}

std::string World::register_again() {
  const int result = ibv_dereg_mr(passing_.release());
  passing_ = register_inbox(rig_, IBV_ACCESS_LOCAL_WRITE);
  return to_string(result);
}

std::string World::create_member(size_t index, const MemberSpec& spec) {
  if (side_ == Side::emulated && !spec.plain && spec.cq == 1) plugin_polls_extended_ = true;
  members_[index] = {
      .spec = spec,
      .link = rig_.link_to({.type = spec.type,
                            .send_cq = cq_at(spec.cq),
                            .srq = spec.plain ? nullptr : srqs_[spec.srq].get(),
                            .send_ops = spec.extended ? uint64_t{IBV_QP_EX_WITH_SEND} : 0})};
  return query(index);
}

std::string World::query(size_t index) {
  const Member& member = members_[index];
  ibv_qp* qp = member.link.member.get();
  ibv_qp_attr attr{};
  ibv_qp_init_attr init{};
  check(ibv_query_qp(qp, &attr, IBV_QP_STATE | IBV_QP_CAP, &init), "ibv_query_qp");
  // Soft-RoCE leaves a member's receive capacities uninitialised.
  if (side_ == Side::native && !member.spec.plain) init.cap.max_recv_wr = init.cap.max_recv_sge = 0;
  // This counts a message that fails only when it is copied, a documented difference.
  if (member.failed || member.spec.type == IBV_QPT_UD) attr.rq_psn = 0;
  std::string text;
  for (const uint32_t value :
       {uint32_t{attr.qp_state}, uint32_t{qp->state}, uint32_t{init.qp_type}, init.cap.max_send_wr,
        init.cap.max_send_sge, init.cap.max_recv_wr, init.cap.max_recv_sge,
        init.cap.max_inline_data, attr.rq_psn, attr.sq_psn}) {
    text += to_string(value) + " ";
  }
  for (const bool fact : {init.srq == srqs_[member.spec.srq].get(), qp->srq == init.srq,
                          init.recv_cq == cq_at(member.spec.cq), qp->recv_cq == init.recv_cq,
                          ibv_qp_to_qp_ex(qp) != nullptr}) {
    text += fact ? 'y' : 'n';
  }
  return text + " " + modify_srq(member.spec.srq, {}, 0);
}

std::string World::misuse(size_t index) {
  ibv_qp* qp = members_[index].link.member.get();
  return join({to_string(try_post_recv(qp, 1, {})), to_string(ibv_destroy_srq(qp->srq)),
               to_string(ibv_destroy_cq(qp->recv_cq)), to_string(ibv_dealloc_pd(qp->pd))});
}

void World::mark_failed(Member& member) {
  if (!member.failed && !member.spec.plain) member.owes_last_wqe = true;
  member.failed = true;
  ibv_qp* qp = member.link.member.get();
  for (Deadline deadline; state_of(qp) != IBV_QPS_ERR;) deadline.pause("the error state");
}

std::string World::fail(size_t index) {
  set_state(members_[index].link.member.get(), IBV_QPS_ERR);
  mark_failed(members_[index]);
  return query(index);
}

std::string World::reset(size_t index) {
  Rig::reconnect(members_[index].link);
  members_[index].failed = false;
  return query(index);
}

std::string World::destroy(size_t index) {
  return to_string(ibv_destroy_qp(members_[index].link.member.release()));
}

// UC has no acknowledgement, but a write lands after whatever was sent before it.
void World::await_write(const Member& member) {
  const Entry flag = rig_.inbox.take(8);
  const Message write = rig_.send(member.link, 8,
                                  {.opcode = IBV_WR_RDMA_WRITE,
                                   .remote_address = flag.sge.addr,
                                   .rkey = rig_.inbox.buffer().rkey()});
  for (Deadline deadline; !is_payload(flag.bytes, write.seed);) deadline.pause("the write");
}

std::string World::send(size_t index, const SendSpec& message) {
  Member& member = members_[index];
  auto& waiting = waiting_[member.spec.srq];
  posted_.at(waiting.front()).fate = message.fate;
  waiting.erase(waiting.begin());

  const bool fails = message.fate != Fate::delivered;
  // Soft-RoCE does not count an error as solicited.
  const unsigned solicited = message.solicited || fails ? IBV_SEND_SOLICITED : 0;
  const Entry target = rig_.inbox.take(message.length);
  // Only a message's last packet is solicited, and an earlier one may be the one that fails.
  if (fails && message.length > 1024) arm(member.spec.cq, false);
  rig_.start_send(member.link, message.length,
                  {.opcode = message.opcode,
                   .flags = IBV_SEND_SIGNALED | solicited,
                   .immediate = message.length * 977,
                   .remote_address = target.sge.addr,
                   .rkey = rig_.inbox.buffer().rkey()});
  const ibv_wc_status status = rig_.sender_status();
  ++due_[member.spec.cq];
  if (member.spec.type == IBV_QPT_UD || fails) {
    collect(member.spec.cq, 1);
  } else if (member.spec.type == IBV_QPT_UC) {
    await_write(member);
  }
  if (is_fatal(message.fate, member.spec.type)) mark_failed(member);
  return fails ? "" : to_string(status) + " " + digest(target.bytes);
}

std::string World::send_to_empty(size_t index, uint32_t length) {
  const Member& member = members_[index];
  // Two documented differences: a message that has waited for its entry counts as solicited, and a
  // solicited one that is dropped lends that to those before it.
  const bool dropped = member.spec.type == IBV_QPT_UC;
  const unsigned solicited = dropped ? 0 : IBV_SEND_SOLICITED;
  rig_.start_send(member.link, length, {.flags = IBV_SEND_SIGNALED | solicited});
  if (dropped) {
    const ibv_wc_status status = rig_.sender_status();
    await_write(member);
    return to_string(status);
  }
  sleep_ms(1);
  size_t accepted = 0;
  const std::string posted = post(member.spec.srq, {{{length, Region::lasting}}}, accepted);
  waiting_[member.spec.srq].clear();
  ++due_[member.spec.cq];
  return posted + " " + to_string(rig_.sender_status());
}

std::string World::send_plain(size_t index, uint32_t length) {
  const Member& member = members_[index];
  Posted& posted = posted_[++last_id_];
  post_recv(member.link.member.get(), last_id_,
            place({length + kGrhSize, Region::lasting}, posted));
  rig_.start_send(member.link, length);
  const ibv_wc_status status = rig_.sender_status();
  ++due_[member.spec.cq];
  if (member.spec.type != IBV_QPT_RC) collect(member.spec.cq, 1);
  return to_string(status);
}

std::string World::member_writes(size_t index, bool fails) {
  Member& member = members_[index];
  const Entry source = rig_.inbox.take(32);
  const Entry target = rig_.outbox.take(32);
  fill_payload(source.bytes, ++last_id_);
  const uint32_t rkey = rig_.outbox.buffer().rkey();
  // Soft-RoCE does not count an error as solicited.
  if (fails) arm(member.spec.cq, false);
  const int result = try_post_send(member.link.member.get(), {.id = last_id_ | kSendBit,
                                                              .sge = source.sge,
                                                              .opcode = IBV_WR_RDMA_WRITE,
                                                              .remote_address = target.sge.addr,
                                                              .rkey = fails ? ~rkey : rkey});
  if (result == 0) ++due_[member.spec.cq];
  collect(member.spec.cq, 1);
  if (fails) mark_failed(member);
  return to_string(result) + " " + digest(target.bytes);
}

std::string World::arm(size_t cq, bool solicited_only) {
  return to_string(ibv_req_notify_cq(cq_at(cq), solicited_only ? 1 : 0));
}

size_t World::index_of(uint32_t qp_num) const {
  for (size_t index = 0; index < kMembers; ++index) {
    const Qp& qp = members_[index].link.member;
    if (qp && qp->qp_num == qp_num) return index;
  }
  throw std::runtime_error("a completion names the unknown queue pair " + to_string(qp_num));
}

std::string World::describe(const ibv_wc& wc, size_t index) {
  const Member& member = members_[index];
  std::string text = "#" + to_string(wc.wr_id & ~kSendBit) + " on " + to_string(index);
  if ((wc.wr_id & kSendBit) != 0) return text + " sent, status " + to_string(wc.status);

  const Posted posted = posted_.at(wc.wr_id);
  posted_.erase(wc.wr_id);
  for (const Entry& piece : posted.pieces) Arena::check_guards(piece, piece.bytes.size());
  ibv_wc_status status = wc.status;
  // Soft-RoCE has its own statuses for a bad entry.
  if (side_ == Side::native &&
      (status == IBV_WC_LOC_QP_OP_ERR || status == IBV_WC_REM_INV_REQ_ERR)) {
    status = posted.fate == Fate::too_long ? IBV_WC_LOC_LEN_ERR : IBV_WC_LOC_PROT_ERR;
  }
  text += " status " + to_string(status);
  if (status != IBV_WC_SUCCESS) return text;  // The other fields and the bytes are undefined.

  for (const uint32_t field :
       {uint32_t{wc.opcode}, wc.byte_len, wc.wc_flags, wc.imm_data, wc.vendor_err,
        uint32_t{wc.pkey_index}, uint32_t{wc.slid}, uint32_t{wc.sl}, uint32_t{wc.dlid_path_bits}}) {
    text += " " + to_string(field);
  }
  text += wc.src_qp == member.link.sender->qp_num ? " from its sender" : " " + to_string(wc.src_qp);
  // A GRH holds a packet identifier and a checksum.
  size_t skip = header_size(member.spec.type);
  for (const Entry& piece : posted.pieces) {
    const size_t skipped = std::min(skip, piece.bytes.size());
    skip -= skipped;
    text += " " + digest(piece.bytes.subspan(skipped));
  }
  return text;
}

void World::collect(size_t cq, size_t batch) {
  std::vector<ibv_wc> wcs;
  for (Deadline deadline;;) {
    if (cq == 0) {
      wcs.resize(batch);
      wcs.resize(ibv_poll_cq(cq_at(cq), static_cast<int>(batch), wcs.data()));
    } else {
      // Soft-RoCE's provider in rdma-core 44 breaks its CQ when a batch runs into the end.
      wcs = extended_cq_.poll(plugin_polls_extended_ ? batch : 1);
    }
    if (wcs.size() > due_[cq]) throw std::runtime_error("a completion too many");
    due_[cq] -= wcs.size();
    for (const ibv_wc& wc : wcs) {
      const size_t index = index_of(wc.qp_num);
      polled_[cq][2 * index + (wc.wr_id >> 63)].push_back(describe(wc, index));
    }
    if (!wcs.empty()) continue;
    if (due_[cq] == 0) return;
    deadline.pause("a completion");
  }
}

std::string World::poll(size_t cq, size_t batch) {
  collect(cq, batch);
  std::string text;
  for (const auto& [queue, lines] : std::exchange(polled_[cq], {})) text += join(lines);
  return text;
}

// Empty for an event that does not count.
std::string World::describe(const ibv_async_event& event) {
  const std::string type = ibv_event_type_str(event.event_type);
  for (size_t srq = 0; srq < kSrqs; ++srq) {
    if (event.element.srq == srqs_[srq].get()) return type + " of SRQ " + to_string(srq);
  }
  for (size_t index = 0; index < kMembers; ++index) {
    Member& member = members_[index];
    if (event.element.qp != member.link.member.get()) continue;
    // Soft-RoCE repeats this event whenever a failed member is touched.
    if (event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED &&
        !std::exchange(member.owes_last_wqe, false) && side_ == Side::native) {
      return {};
    }
    return type + " of member " + to_string(index);
  }
  return type + " of an unknown object";
}

std::vector<std::string> World::take_events(size_t expected) {
  const auto owes = [](const Member& member) { return member.owes_last_wqe; };
  std::vector<std::string> events;
  Deadline deadline;
  do {
    while (const auto event = try_async_event(rig_.device.context())) {
      if (std::string text = describe(*event); !text.empty()) events.push_back(std::move(text));
    }
    while (const ibv_cq* cq = try_cq_event(rig_.channel.get())) {
      events.emplace_back(cq == cq_at(0) ? "completion of CQ 0" : "completion of CQ 1");
    }
  } while ((events.size() < expected || std::ranges::any_of(members_, owes)) && deadline.wait());
  std::ranges::sort(events);
  return events;
}

}  // namespace verbshim::test
