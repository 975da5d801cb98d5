// The commands that come by write().
#include "tests/models/qp_states.h"
#include "tests/models/uverbs.h"

namespace model {

// A command's body, with the driver's bytes behind it. One that has a response begins with its
// address.
struct Uverbs::Command {
  std::span<const uint8_t> body;
  size_t response_bytes = 0;
  bool is_extended = false;

  template <class Request>
  [[nodiscard]] Request get() const {
    return DriverData{body, {}}.request<Request>();
  }
  [[nodiscard]] std::span<uint8_t> response() const {
    return {reinterpret_cast<uint8_t*>(get<uint64_t>()), response_bytes};
  }
  template <class Response>
  void respond(const Response& value) const {
    DriverData{{}, response()}.respond(value);
  }
  template <class Request, class Response>
  [[nodiscard]] DriverData driver_data() const {
    return {body.subspan(sizeof(Request)), response().subspan(sizeof(Response))};
  }
};

namespace {

constexpr uint32_t kMaxObjects = 1 << 16;

int query_port(const Uverbs::Command& command) {
  if (command.get<ib_uverbs_query_port>().port_num != 1) return EINVAL;
  ib_uverbs_query_port_resp port{};
  port.state = IBV_PORT_ACTIVE;
  port.max_mtu = port.active_mtu = IBV_MTU_4096;
  port.gid_tbl_len = 2;
  port.pkey_tbl_len = 1;
  port.max_msg_sz = 1U << 31;
  port.link_layer = IBV_LINK_LAYER_ETHERNET;
  command.respond(port);
  return 0;
}

Host* host_at(const __u8 (&gid)[16]) {
  return find_host(load<ibv_gid>(reinterpret_cast<uintptr_t>(gid)));
}

// Calls `visit` with each attribute that a modify sets and a query shows: its flag, and its place
// in the kernel's struct and in ours.
template <class Kernel, class Attr, class Visit>
void for_each_attribute(Kernel& kernel, Attr& attr, Visit visit) {
  visit(IBV_QP_ACCESS_FLAGS, kernel.qp_access_flags, attr.qp_access_flags);
  visit(IBV_QP_PORT, kernel.port_num, attr.port_num);
  visit(IBV_QP_QKEY, kernel.qkey, attr.qkey);
  visit(IBV_QP_PATH_MTU, kernel.path_mtu, attr.path_mtu);
  visit(IBV_QP_DEST_QPN, kernel.dest_qp_num, attr.dest_qp_num);
  visit(IBV_QP_SQ_PSN, kernel.sq_psn, attr.sq_psn);
  visit(IBV_QP_RQ_PSN, kernel.rq_psn, attr.rq_psn);
  visit(IBV_QP_TIMEOUT, kernel.timeout, attr.timeout);
  visit(IBV_QP_RETRY_CNT, kernel.retry_cnt, attr.retry_cnt);
  visit(IBV_QP_RNR_RETRY, kernel.rnr_retry, attr.rnr_retry);
  visit(IBV_QP_MIN_RNR_TIMER, kernel.min_rnr_timer, attr.min_rnr_timer);
  visit(IBV_QP_MAX_QP_RD_ATOMIC, kernel.max_rd_atomic, attr.max_rd_atomic);
  visit(IBV_QP_MAX_DEST_RD_ATOMIC, kernel.max_dest_rd_atomic, attr.max_dest_rd_atomic);
}

// Takes back the events that nobody has read, and returns how many were.
uint32_t events_read(const std::shared_ptr<sim::EventPipe>& pipe, uint64_t object,
                     uint32_t raised) {
  return raised != 0 ? raised - pipe->withdraw(reinterpret_cast<void*>(object)) : 0;
}

}  // namespace

int Uverbs::write(std::span<const uint8_t> bytes) {
  const auto header = DriverData{bytes, {}}.request<ib_uverbs_cmd_hdr>();
  if (header.command == (IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_MODIFY_QP)) {
    return modify_qp({bytes.subspan(sizeof header + sizeof(ib_uverbs_ex_cmd_hdr)), 0, true});
  }
  return dispatch(header.command, {bytes.subspan(sizeof header), size_t{4} * header.out_words});
}

int Uverbs::dispatch(uint32_t number, const Command& command) {
  switch (number) {
    case IB_USER_VERBS_CMD_QUERY_DEVICE:
      return query_device(command);
    case IB_USER_VERBS_CMD_QUERY_PORT:
      return query_port(command);
    case IB_USER_VERBS_CMD_ALLOC_PD:
      return alloc_pd(command);
    case IB_USER_VERBS_CMD_REG_MR:
      return reg_mr(command);
    case IB_USER_VERBS_CMD_CREATE_AH:
      return create_ah(command);
    case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL: {
      const int fd = EventFile::open(sizeof(ib_uverbs_comp_event_desc));
      command.respond(fd);
      return fd < 0 ? EMFILE : 0;
    }
    case IB_USER_VERBS_CMD_RESIZE_CQ:
      return resize_cq(command);
    case IB_USER_VERBS_CMD_MODIFY_QP:
      return modify_qp(command);
    case IB_USER_VERBS_CMD_QUERY_QP:
      return query_qp(command);
    case IB_USER_VERBS_CMD_DESTROY_CQ:
      return destroy_cq(command);
    case IB_USER_VERBS_CMD_DESTROY_QP:
      return destroy_qp(command);
    case IB_USER_VERBS_CMD_DEALLOC_PD:
    case IB_USER_VERBS_CMD_DEREG_MR:
    case IB_USER_VERBS_CMD_DESTROY_AH:
      return take(command.get<uint32_t>()) ? 0 : EBUSY;
    default:
      return EOPNOTSUPP;
  }
}

int Uverbs::query_device(const Command& command) const {
  const Profile& adapter = profile();
  ib_uverbs_query_device_resp device{};
  device.node_guid = device.sys_image_guid = htobe64(host_.guid());
  device.vendor_id = adapter.vendor_id;
  device.vendor_part_id = adapter.part_id;
  device.max_mr_size = UINT64_MAX;
  device.page_size_cap = 4096;
  device.max_qp = device.max_cq = device.max_mr = device.max_pd = device.max_ah = kMaxObjects;
  device.max_qp_wr = adapter.max_qp_wr;
  device.max_sge = adapter.max_sge;
  device.max_sge_rd = adapter.max_sge_rd;
  device.max_cqe = adapter.max_cqe;
  device.device_cap_flags = adapter.capability_flags;
  device.max_qp_rd_atom = device.max_qp_init_rd_atom = kMaxReads;
  device.max_pkeys = device.phys_port_cnt = 1;
  command.respond(device);
  return 0;
}

int Uverbs::alloc_pd(const Command& command) {
  if (std::getenv("MODEL_OUT_OF_PDS") != nullptr) return ENOMEM;
  auto pd = std::make_unique<Pd>();
  pd->number = host_.next_number++;
  command.driver_data<ib_uverbs_alloc_pd, ib_uverbs_alloc_pd_resp>().respond(pd->number);
  command.respond(add(std::move(pd)));
  return 0;
}

int Uverbs::reg_mr(const Command& command) {
  const auto request = command.get<ib_uverbs_reg_mr>();
  Pd* pd = find<Pd>(request.pd_handle);
  if (pd == nullptr || request.length == 0 ||
      (request.access_flags & ~profile().region_access) != 0) {
    return EINVAL;
  }
  const uint32_t key = host_.next_number++ << 8;
  host_.regions[key] = {pd->number, request.start, request.hca_va, request.length,
                        request.access_flags};
  auto region = std::make_unique<Object>();
  region->use(*pd);
  region->unlist = [this, key] { host_.regions.erase(key); };
  command.respond(ib_uverbs_reg_mr_resp{add(std::move(region)), key, key});
  return 0;
}

int Uverbs::create_ah(const Command& command) {
  const auto request = command.get<ib_uverbs_create_ah>();
  Pd* pd = find<Pd>(request.pd_handle);
  if (!profile().has_ud) return EOPNOTSUPP;
  if (pd == nullptr || request.attr.is_global == 0) return EINVAL;
  // irdma has 17 bits for this number.
  uint32_t number = 1;
  while (!host_.destinations.emplace(number, host_at(request.attr.grh.dgid)).second) ++number;
  auto handle = std::make_unique<Object>();
  handle->use(*pd);
  handle->unlist = [this, number] { host_.destinations.erase(number); };
  // Both drivers' own responses begin with the number, after padding to eight bytes or none.
  command.driver_data<ib_uverbs_create_ah, ib_uverbs_create_ah_resp>().respond(
      std::array{number, number});
  command.respond(add(std::move(handle)));
  return 0;
}

int Uverbs::resize_cq(const Command& command) {
  const auto request = command.get<ib_uverbs_resize_cq>();
  Cq* cq = find<Cq>(request.cq_handle);
  if (cq == nullptr) return EINVAL;
  const int error =
      cq->resize(request.cqe, command.driver_data<ib_uverbs_resize_cq, ib_uverbs_resize_cq_resp>());
  command.respond(cq->entries);
  return error;
}

int Uverbs::modify_qp(const Command& command) {
  const auto request = command.get<ib_uverbs_modify_qp>();
  Qp* qp = find<Qp>(request.qp_handle);
  if (qp == nullptr) return EINVAL;
  const size_t own_bytes = command.is_extended ? sizeof(ib_uverbs_ex_modify_qp) : sizeof request;
  if ((request.attr_mask & IBV_QP_STATE) != 0) {
    const auto next = static_cast<ibv_qp_state>(request.qp_state);
    if (const int error = change_state(*qp, next, {command.body.subspan(own_bytes), {}}))
      return error;
  }
  for_each_attribute(request, qp->attr, [&]<class Field>(int flag, auto from, Field& to) {
    if ((request.attr_mask & flag) != 0) to = static_cast<Field>(from);
  });
  if ((request.attr_mask & IBV_QP_AV) != 0) qp->peer_host = host_at(request.dest.dgid);
  return 0;
}

int Uverbs::query_qp(const Command& command) {
  const Qp* qp = find<Qp>(command.get<ib_uverbs_query_qp>().qp_handle);
  if (qp == nullptr) return EINVAL;
  ibv_qp_attr attr = qp->attr;
  attr.cap = qp->cap;
  qp->adjust(attr);
  ib_uverbs_query_qp_resp answer{};
  for_each_attribute(answer, attr, []<class Field>(int /*flag*/, Field& to, auto from) {
    to = static_cast<Field>(from);
  });
  answer.qp_state = answer.cur_qp_state = attr.qp_state;
  answer.max_send_wr = attr.cap.max_send_wr;
  answer.max_recv_wr = attr.cap.max_recv_wr;
  answer.max_send_sge = attr.cap.max_send_sge;
  answer.max_recv_sge = attr.cap.max_recv_sge;
  answer.max_inline_data = attr.cap.max_inline_data;
  command.respond(answer);
  return 0;
}

int Uverbs::destroy_cq(const Command& command) {
  const std::unique_ptr<Object> taken = take(command.get<ib_uverbs_destroy_cq>().cq_handle);
  if (!taken) return EBUSY;
  const auto& cq = dynamic_cast<Cq&>(*taken);
  command.respond(ib_uverbs_destroy_cq_resp{
      events_read(cq.channel, cq.user_handle, cq.completion_event_count),
      events_read(cq.async_events, cq.user_handle, cq.async_event_count)});
  return 0;
}

int Uverbs::destroy_qp(const Command& command) {
  const std::unique_ptr<Object> taken = take(command.get<ib_uverbs_destroy_qp>().qp_handle);
  if (!taken) return EINVAL;
  const auto& qp = dynamic_cast<Qp&>(*taken);
  command.respond(events_read(qp.async_events, qp.user_handle, qp.async_event_count));
  return 0;
}

}  // namespace model
