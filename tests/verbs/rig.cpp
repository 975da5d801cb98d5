#include "tests/verbs/rig.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>
#include <system_error>
#include <tuple>
#include <utility>

namespace verbshim::test {
namespace {

constexpr uint8_t kGuard = 0xa5;
constexpr size_t kGap = 19;  // Odd, so that entries are unaligned.
constexpr int kCqEntries = 1024;

void require_equal(uint64_t actual, uint64_t expected, const char* what) {
  if (actual == expected) return;
  throw std::runtime_error(std::string(what) + " is " + std::to_string(actual) + ", expected " +
                           std::to_string(expected));
}

bool is_guard(const uint8_t* bytes, size_t length) {
  return length == 0 || (bytes[0] == kGuard && std::memcmp(bytes, bytes + 1, length - 1) == 0);
}

bool senders_are(std::string_view kind) {
  const char* setting = std::getenv("TEST_SENDERS");
  return setting != nullptr && kind == setting;
}

LinkSpec default_path() { return senders_are("finite") ? LinkSpec{.rnr_retry = 0} : LinkSpec{}; }

void activate(const Link& link, const LinkSpec& path) {
  if (link.member->qp_type == IBV_QPT_UD) {
    activate_ud(link.member.get());
    activate_ud(link.sender.get());
  } else {
    connect_pair(link.member.get(), link.sender.get(), path);
  }
}

ibv_cq_ex* create_extended_cq(const Device& device, ibv_comp_channel* channel) {
  ibv_cq_init_attr_ex init{};
  init.cqe = kCqEntries;
  init.channel = channel;
  init.wc_flags =
      IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM | IBV_WC_EX_WITH_QP_NUM | IBV_WC_EX_WITH_SRC_QP;
  return check(ibv_create_cq_ex(device.context(), &init), "ibv_create_cq_ex");
}

ibv_wc read_current(ibv_cq_ex* cq) {
  ibv_wc wc{};
  wc.wr_id = cq->wr_id;
  wc.status = cq->status;
  wc.qp_num = ibv_wc_read_qp_num(cq);
  if (wc.status != IBV_WC_SUCCESS) return wc;
  wc.opcode = ibv_wc_read_opcode(cq);
  wc.byte_len = ibv_wc_read_byte_len(cq);
  wc.wc_flags = ibv_wc_read_wc_flags(cq);
  wc.imm_data = ibv_wc_read_imm_data(cq);
  wc.src_qp = ibv_wc_read_src_qp(cq);
  return wc;
}

}  // namespace

bool testing_native_srq() {
  const char* setting = std::getenv("VERBSHIM_SRQ");
  return setting != nullptr && std::strcmp(setting, "off") == 0;
}

Device open_plain_device() {
  const ScopedEmulation none("off");
  return Device();
}

Arena::Arena(Buffer buffer) : buffer_(std::move(buffer)) {}

Entry Arena::take(size_t length) {
  const size_t span = length + 2 * kGap;
  if (span > buffer_.size()) throw std::length_error("the arena is too small");
  if (cursor_ + span > buffer_.size()) cursor_ = 0;
  std::memset(buffer_.data() + cursor_, kGuard, span);
  const size_t offset = std::exchange(cursor_, cursor_ + span) + kGap;
  return {++taken_, buffer_.sge(offset, length), buffer_.bytes(offset, length)};
}

void Arena::check_guards(const Entry& entry, size_t written) {
  const uint8_t* start = entry.bytes.data();
  if (is_guard(start - kGap, kGap) &&
      is_guard(start + written, entry.bytes.size() - written + kGap)) {
    return;
  }
  throw std::runtime_error("entry " + std::to_string(entry.id) + " was written outside its first " +
                           std::to_string(written) + " bytes");
}

uint32_t header_size(ibv_qp_type type) { return type == IBV_QPT_UD ? kGrhSize : 0; }

const char* type_name(ibv_qp_type type) {
  if (type == IBV_QPT_RC) return "RC";
  return type == IBV_QPT_UC ? "UC" : "UD";
}

Rig::Rig(const RigSpec& spec)
    : device(spec.context != nullptr ? Device(spec.context) : Device()),
      peer(spec.context != nullptr ? Device(spec.context) : open_plain_device()),
      inbox(Buffer(device.pd(), spec.memory, kAllAccess | IBV_ACCESS_MW_BIND)),
      outbox(Buffer(peer.pd(), spec.peer_memory)),
      channel(device.make_channel()),
      cq(device.make_cq(kCqEntries, channel.get())),
      peer_cq(peer.make_cq(kCqEntries)),
      srq(device.make_srq(spec.depth, spec.sges)) {}

Link Rig::link_to(QpSpec member, const Path& path, ibv_pd* pd) {
  if (member.send_cq == nullptr) member.send_cq = cq.get();
  Link link;
  link.member = make_qp(pd != nullptr ? pd : device.pd(), member);
  link.sender =
      make_qp(peer.pd(), {.type = member.type, .send_cq = peer_cq.get(), .send_depth = 128});
  if (member.type == IBV_QPT_UD) link.route = peer.make_ah(device.gid());
  if (is_iwarp(device.context()) || (!path && member.type == IBV_QPT_RC && senders_are("cm"))) {
    if (!switchboard) switchboard = std::make_unique<Switchboard>();
    switchboard->connect(link.sender.get(), link.member.get());
  } else {
    activate(link, path.value_or(default_path()));
  }
  return link;
}

Link Rig::link_through(Switchboard& board, const rdma_conn_param& parameters, bool calls) const {
  const Switchboard::End sender{peer.pd(), {.send_cq = peer_cq.get(), .send_depth = 256}};
  const Switchboard::End member{device.pd(), {.send_cq = cq.get(), .srq = srq.get()}};
  Link link;
  if (calls) {
    std::tie(link.member, link.sender) = board.connect(member, sender, parameters);
  } else {
    std::tie(link.sender, link.member) = board.connect(sender, member, parameters);
  }
  return link;
}

Link Rig::link(ibv_qp_type type, const Path& path) {
  return link_to({.type = type, .srq = srq.get()}, path);
}

std::vector<Link> Rig::links(size_t count, ibv_qp_type type, const Path& path) {
  std::vector<Link> made(count);
  for (Link& each : made) each = link(type, path);
  return made;
}

void Rig::reconnect(const Link& link) {
  set_state(link.sender.get(), IBV_QPS_RESET);
  set_state(link.member.get(), IBV_QPS_RESET);
  activate(link, default_path());
}

void Rig::renew(Link& link) {
  const Qp trial = make_qp(peer.pd(), {.send_cq = peer_cq.get()});
  to_init(trial.get());
  set_state(trial.get(), IBV_QPS_RESET);
  try {
    to_init(trial.get());
    if (!is_iwarp(device.context())) return reconnect(link);
  } catch (const std::system_error&) {
    // irdma has taken the reset as a move to ERR.
  }
  link = this->link(link.member->qp_type);
}

std::vector<ibv_qp_type> Rig::types(std::vector<ibv_qp_type> wanted) const {
  std::erase_if(wanted, [this](ibv_qp_type type) {
    ibv_qp_init_attr init = init_attr({.type = type, .send_cq = peer_cq.get()});
    return type != IBV_QPT_RC && !Qp(ibv_create_qp(peer.pd(), &init));
  });
  return wanted;
}

Entry Rig::post(size_t length) {
  const Entry entry = inbox.take(length);
  post_recv(srq.get(), entry.id, entry.sge);
  return entry;
}

std::vector<Entry> Rig::post_many(size_t count, size_t length) {
  std::vector<Entry> entries(count);
  for (Entry& entry : entries) entry = post(length);
  return entries;
}

Message Rig::start_send(const Link& link, uint32_t length, Send how) {
  const Entry source = outbox.take(length);
  how.id = ++messages_sent;
  how.sge = source.sge;
  how.ah = link.route.get();
  how.qpn = link.member->qp_num;
  fill_payload(source.bytes, how.id);
  post_send(link.sender.get(), how);
  return {how.id, length, header_size(link.member->qp_type), link.member->qp_num};
}

Message Rig::send(const Link& link, uint32_t length, const Send& how) {
  const Message message = start_send(link, length, how);
  next_success(peer_cq.get());
  return message;
}

ibv_wc_status Rig::sender_status() const { return next_completion(peer_cq.get()).status; }

void Rig::check_completion(const ibv_wc& wc, uint64_t id, uint32_t qp_num, uint32_t length) {
  require_equal(wc.status, IBV_WC_SUCCESS, "the receive's status");
  require_equal(wc.wr_id, id, "wr_id");
  require_equal(wc.opcode, IBV_WC_RECV, "opcode");
  require_equal(wc.qp_num, qp_num, "qp_num");
  require_equal(wc.byte_len, length, "byte_len");
}

void Rig::check_delivery(const ibv_wc& wc, const Entry& entry, const Message& message) {
  check_completion(wc, entry.id, message.qp_num, message.header + message.length);
  check_payload(entry.bytes.subspan(message.header, message.length), message.seed);
  Arena::check_guards(entry, wc.byte_len);
}

ibv_wc Rig::receive(const Entry& entry, const Message& message) const {
  const ibv_wc wc = next_completion(cq.get());
  check_delivery(wc, entry, message);
  return wc;
}

void Rig::exchange(const Link& link, uint32_t length) {
  const Entry entry = post(header_size(link.member->qp_type) + length);
  receive(entry, send(link, length));
}

void Rig::expect_event(ibv_event_type type, const void* object) const {
  ibv_async_event event = next_async_event(device.context());
  const bool is_failure =
      event.event_type == IBV_EVENT_QP_FATAL || event.event_type == IBV_EVENT_QP_ACCESS_ERR;
  if (type == IBV_EVENT_QP_LAST_WQE_REACHED && is_failure && event.element.qp == object) {
    event = next_async_event(device.context());
  }
  require_equal(event.event_type, type, "the event's type");
  require_equal(reinterpret_cast<uintptr_t>(event.element.qp), reinterpret_cast<uintptr_t>(object),
                "the event's object");
}

void Rig::expect_quiet() const {
  if (const auto wc = try_completion(cq.get(), kQuietMs)) {
    throw std::runtime_error("unexpected completion of " + std::to_string(wc->wr_id) + ": " +
                             ibv_wc_status_str(wc->status));
  }
  if (const auto event = try_async_event(device.context())) {
    throw std::runtime_error(std::string("unexpected event: ") +
                             ibv_event_type_str(event->event_type));
  }
}

ibv_srq_attr Rig::query() const {
  ibv_srq_attr attr{};
  check(ibv_query_srq(srq.get(), &attr), "ibv_query_srq");
  return attr;
}

int Rig::resize(uint32_t max_wr) const {
  ibv_srq_attr attr{.max_wr = max_wr, .max_sge = 0, .srq_limit = 0};
  return ibv_modify_srq(srq.get(), &attr, IBV_SRQ_MAX_WR);
}

int Rig::set_limit(uint32_t limit) const {
  ibv_srq_attr attr{.max_wr = 0, .max_sge = 0, .srq_limit = limit};
  return ibv_modify_srq(srq.get(), &attr, IBV_SRQ_LIMIT);
}

std::vector<ibv_recv_wr> chain_requests(std::span<std::vector<ibv_sge>> sges, uint64_t first_id) {
  std::vector<ibv_recv_wr> requests(sges.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    requests[i] = {.wr_id = first_id + i,
                   .next = i + 1 < requests.size() ? &requests[i + 1] : nullptr,
                   .sg_list = sges[i].data(),
                   .num_sge = static_cast<int>(sges[i].size())};
  }
  return requests;
}

ExtendedCq::ExtendedCq(const Device& device, ibv_comp_channel* channel)
    : extended(create_extended_cq(device, channel)), cq(ibv_cq_ex_to_cq(extended)) {}

std::vector<ibv_wc> ExtendedCq::poll(size_t most) const {
  std::vector<ibv_wc> batch;
  ibv_poll_cq_attr attr{};
  int result = ibv_start_poll(extended, &attr);
  if (result == ENOENT) return batch;
  check(result, "ibv_start_poll");
  do {
    batch.push_back(read_current(extended));
  } while (batch.size() < most && (result = ibv_next_poll(extended)) == 0);
  ibv_end_poll(extended);
  if (result != ENOENT) check(result, "ibv_next_poll");
  return batch;
}

}  // namespace verbshim::test
