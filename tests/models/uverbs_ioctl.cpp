// The commands that come by ioctl().
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#include "tests/models/transport.h"
#include "tests/models/uverbs.h"

namespace model {

class Uverbs::Call {
 public:
  explicit Call(ib_uverbs_ioctl_hdr& header) : attributes_(&header.attrs[0], header.num_attrs) {}

  [[nodiscard]] ib_uverbs_attr* find(uint16_t id) const {
    const auto found = std::ranges::find(attributes_, id, &ib_uverbs_attr::attr_id);
    return found != attributes_.end() ? &*found : nullptr;
  }

  // A handle, a descriptor or a constant; -1 if it is absent.
  [[nodiscard]] int64_t number(uint16_t id) const {
    const ib_uverbs_attr* attribute = find(id);
    return attribute != nullptr ? attribute->data_s64 : -1;
  }

  // Up to eight bytes travel in the attribute itself.
  [[nodiscard]] std::span<const uint8_t> input(uint16_t id) const {
    const ib_uverbs_attr* attribute = find(id);
    if (attribute == nullptr) return {};
    const bool is_inline = attribute->len <= sizeof attribute->data;
    return {is_inline ? reinterpret_cast<const uint8_t*>(&attribute->data)
                      : reinterpret_cast<const uint8_t*>(attribute->data),
            attribute->len};
  }

  std::span<uint8_t> output(uint16_t id) {
    ib_uverbs_attr* attribute = find(id);
    if (attribute == nullptr) return {};
    attribute->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
    return {reinterpret_cast<uint8_t*>(attribute->data), attribute->len};
  }

  template <class T>
  [[nodiscard]] T get(uint16_t id) const {
    return DriverData{input(id), {}}.request<T>();
  }
  template <class T>
  void put(uint16_t id, const T& value) {
    DriverData{{}, output(id)}.respond(value);
  }
  DriverData driver_data() { return {input(UVERBS_ATTR_UHW_IN), output(UVERBS_ATTR_UHW_OUT)}; }

 private:
  std::span<ib_uverbs_attr> attributes_;
};

int Uverbs::ioctl(ib_uverbs_ioctl_hdr& header) {
  Call call(header);
  const auto is = [&](uint16_t object, uint16_t method) {
    return header.object_id == object && header.method_id == method;
  };
  if (is(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT)) {
    call.put(UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, uint32_t{4});
    call.put(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, uint64_t{0});
    fabric().adapter->open_context(call.driver_data());
    return 0;
  }
  if (is(UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC)) {
    const int fd = EventFile::open(sizeof(ib_uverbs_async_event_desc));
    call.find(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE)->data_s64 = fd;
    return fd < 0 ? EMFILE : 0;
  }
  if (is(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY)) return query_gid(call);
  if (is(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE)) return query_gid_table(call);
  if (is(UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE)) return create_cq(call);
  if (is(UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE)) return create_qp(call);
  return EPROTONOSUPPORT;
}

// Entries 0 and 1 are alike, since the tests take Soft-RoCE's index for an IPv4 address.
ibv_gid_entry Uverbs::gid_entry(uint32_t index) const {
  return {host_.gid(), index, 1, profile().is_iwarp ? IBV_GID_TYPE_IB : IBV_GID_TYPE_ROCE_V2, 0};
}

int Uverbs::query_gid_table(Call& call) const {
  const std::array table{gid_entry(0), gid_entry(1)};
  if (call.output(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES).size() < sizeof table) return EINVAL;
  call.put(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, table);
  call.put(UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, uint64_t{table.size()});
  return 0;
}

int Uverbs::query_gid(Call& call) const {
  const auto index = static_cast<uint32_t>(call.number(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX));
  if (call.number(UVERBS_ATTR_QUERY_GID_ENTRY_PORT) != 1 || index > 1) return EINVAL;
  call.put(UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, gid_entry(index));
  return 0;
}

int Uverbs::create_cq(Call& call) {
  std::unique_ptr<Cq> cq = fabric().adapter->make_cq();
  cq->number = host_.next_number++;
  cq->entries = call.get<uint32_t>(UVERBS_ATTR_CREATE_CQ_CQE);
  cq->user_handle = call.get<uint64_t>(UVERBS_ATTR_CREATE_CQ_USER_HANDLE);
  cq->channel = EventFile::pipe_of(call.number(UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL));
  cq->async_events = EventFile::pipe_of(call.number(UVERBS_ATTR_CREATE_CQ_EVENT_FD));
  if (cq->entries == 0) return EINVAL;
  if (const int error = cq->create(call.driver_data())) return error;
  host_.cqs[cq->number] = cq.get();
  cq->unlist = [this, number = cq->number] { host_.cqs.erase(number); };
  call.put(UVERBS_ATTR_CREATE_CQ_RESP_CQE, cq->entries);
  call.find(UVERBS_ATTR_CREATE_CQ_HANDLE)->data = add(std::move(cq));
  return 0;
}

int Uverbs::create_qp(Call& call) {
  std::unique_ptr<Qp> qp = fabric().adapter->make_qp();
  qp->host = &host_;
  qp->type = static_cast<ibv_qp_type>(call.number(UVERBS_ATTR_CREATE_QP_TYPE));
  if (qp->type != IBV_QPT_RC && (qp->type != IBV_QPT_UD || !profile().has_ud)) return EOPNOTSUPP;
  Pd* pd = find<Pd>(call.number(UVERBS_ATTR_CREATE_QP_PD_HANDLE));
  qp->send_cq = find<Cq>(call.number(UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE));
  qp->recv_cq = find<Cq>(call.number(UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE));
  if (pd == nullptr || qp->send_cq == nullptr || qp->recv_cq == nullptr ||
      call.find(UVERBS_ATTR_CREATE_QP_SRQ_HANDLE) != nullptr) {
    die("a queue pair was made with an SRQ, or with an object that is not the device's");
  }
  qp->number = host_.next_number++;
  qp->pd = pd->number;
  qp->cap = call.get<ibv_qp_cap>(UVERBS_ATTR_CREATE_QP_CAP);
  qp->user_handle = call.get<uint64_t>(UVERBS_ATTR_CREATE_QP_USER_HANDLE);
  qp->async_events = EventFile::pipe_of(call.number(UVERBS_ATTR_CREATE_QP_EVENT_FD));
  if (const int error = qp->create(call.driver_data())) return error;
  for (Object* used : std::array<Object*, 3>{pd, qp->send_cq, qp->recv_cq}) qp->use(*used);
  host_.qps[qp->number] = qp.get();
  qp->unlist = [&self = *qp] {
    fail(self);
    cancel_timer(self.timer);
    self.host->qps.erase(self.number);
  };
  call.put(UVERBS_ATTR_CREATE_QP_RESP_CAP, qp->cap);
  call.put(UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, qp->number);
  call.find(UVERBS_ATTR_CREATE_QP_HANDLE)->data = add(std::move(qp));
  return 0;
}

}  // namespace model
