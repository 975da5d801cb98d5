#include "tests/sim/objects.h"

namespace sim {
namespace {

Cq& cq_of(ibv_cq_ex* cq) { return *static_cast<Cq*>(cq); }

bool take(Cq& cq, ibv_wc& wc) {
  if (cq.entries.empty()) return false;
  const Completion& next = cq.entries.front();
  wc = next.wc;
  if (next.qp != nullptr) next.qp->send_slots_used -= next.send_slots;
  cq.entries.pop();
  return true;
}

int poll_cq(ibv_cq* public_cq, int most, ibv_wc* wc) {
  const Lock lock(public_cq->context);
  run_due_timers();
  Cq& cq = own<Cq>(public_cq);
  int count = 0;
  while (count < most && take(cq, wc[count])) ++count;
  return count;
}

int next_poll(ibv_cq_ex* public_cq) {
  Cq& cq = cq_of(public_cq);
  if (poll_cq(ibv_cq_ex_to_cq(public_cq), 1, &cq.current) == 0) return ENOENT;
  cq.wr_id = cq.current.wr_id;
  cq.status = cq.current.status;
  return 0;
}

// Holds the CQ from a successful start to the end, as vendors do.
int start_poll(ibv_cq_ex* cq, ibv_poll_cq_attr* /*attr*/) {
  pthread_mutex_lock(&cq_of(cq).polling);
  const int result = next_poll(cq);
  if (result != 0) pthread_mutex_unlock(&cq_of(cq).polling);
  return result;
}

template <auto field, class Result>
Result read_field(ibv_cq_ex* cq) {
  return cq_of(cq).current.*field;
}

Cq* make_cq(ibv_context* context, int64_t entries, ibv_comp_channel* channel) {
  const Lock lock(context);
  if (fails("create_cq")) return nullptr;
  if (entries < 1 || entries > max_cq_entries) return refuse(EINVAL);
  Cq& cq = create<Cq>(context);
  cq.cqe = static_cast<int>(entries);
  cq.events = channel != nullptr ? &static_cast<Channel*>(channel)->events : nullptr;
  ++host_of(context).usage.cqs;
  return &cq;
}

ibv_cq* create_cq(ibv_context* context, int entries, ibv_comp_channel* channel, int /*vector*/) {
  return ibv_cq_ex_to_cq(make_cq(context, entries, channel));
}

ibv_cq_ex* create_cq_ex(ibv_context* context, ibv_cq_init_attr_ex* attr) {
  if ((attr->wc_flags & ~uint64_t{IBV_WC_STANDARD_FLAGS}) != 0) return refuse(EOPNOTSUPP);
  Cq* cq = make_cq(context, attr->cqe, attr->channel);
  if (cq == nullptr) return nullptr;
  cq->start_poll = start_poll;
  cq->next_poll = next_poll;
  cq->end_poll = [](ibv_cq_ex* self) { pthread_mutex_unlock(&cq_of(self).polling); };
  cq->read_opcode = read_field<&ibv_wc::opcode>;
  cq->read_vendor_err = read_field<&ibv_wc::vendor_err>;
  cq->read_wc_flags = read_field<&ibv_wc::wc_flags>;
  const auto asked = [attr](uint64_t flag) { return (attr->wc_flags & flag) != 0; };
  if (asked(IBV_WC_EX_WITH_BYTE_LEN)) cq->read_byte_len = read_field<&ibv_wc::byte_len>;
  if (asked(IBV_WC_EX_WITH_IMM)) {
    cq->read_imm_data = [](ibv_cq_ex* self) { return cq_of(self).current.imm_data; };
  }
  if (asked(IBV_WC_EX_WITH_QP_NUM)) cq->read_qp_num = read_field<&ibv_wc::qp_num>;
  if (asked(IBV_WC_EX_WITH_SRC_QP)) cq->read_src_qp = read_field<&ibv_wc::src_qp>;
  if (asked(IBV_WC_EX_WITH_SLID)) cq->read_slid = read_field<&ibv_wc::slid>;
  if (asked(IBV_WC_EX_WITH_SL)) cq->read_sl = read_field<&ibv_wc::sl>;
  if (asked(IBV_WC_EX_WITH_DLID_PATH_BITS)) {
    cq->read_dlid_path_bits = read_field<&ibv_wc::dlid_path_bits>;
  }
  return cq;
}

int req_notify_cq(ibv_cq* public_cq, int solicited_only) {
  const Lock lock(public_cq->context);
  if (fails("req_notify_cq")) return errno;
  Cq& cq = own<Cq>(public_cq);
  cq.armed = std::max(cq.armed, solicited_only != 0 ? Armed::solicited : Armed::any);
  return 0;
}

int resize_cq(ibv_cq* cq, int entries) {
  const Lock lock(cq->context);
  if (fails("resize_cq")) return errno;
  if (entries < 1 || entries > max_cq_entries ||
      static_cast<size_t>(entries) < own<Cq>(cq).entries.size()) {
    return EINVAL;
  }
  own<Cq>(cq).cqe = entries;
  return 0;
}

int destroy_cq(ibv_cq* public_cq) {
  std::unique_ptr<Object> owner;
  {
    const Lock lock(public_cq->context);
    if (release_fails("destroy_cq")) return errno;
    if (!own<Cq>(public_cq).release()) return errno = EBUSY;
    owner = state_of(public_cq->context).objects.take(public_cq->handle);
  }
  Cq& cq = *reinterpret_cast<Cq*>(public_cq);
  await_acknowledgements(cq.mutex, cq.cond, cq.comp_events_completed, cq.completion_events);
  await_acknowledgements(cq.mutex, cq.cond, cq.async_events_completed, cq.async_events);
  return 0;
}

}  // namespace

void Cq::add(const Completion& completion, Wakes wakes) {
  if (overflowed) return;
  if (entries.size() == static_cast<size_t>(cqe)) {
    overflowed = true;
    ++network().totals.cq_overflows;
    ++async_events;
    raise(context, this, IBV_EVENT_CQ_ERR);
    return;
  }
  entries.push() = completion;
  if (events == nullptr || wakes == Wakes::nobody || armed == Armed::no) return;
  if (armed == Armed::solicited && wakes != Wakes::solicited) return;
  armed = Armed::no;
  ++completion_events;
  const uint64_t record = reinterpret_cast<uintptr_t>(this);
  events->write(&record);
}

void Cq::forget(const Qp& qp) {
  size_t kept = 0;
  for (size_t i = 0; i < entries.size(); ++i) {
    Completion entry = entries[i];
    if (entry.qp == &qp) {
      if (network().personality.purges_completions) continue;
      entry.qp = nullptr;
    }
    entries[kept++] = entry;
  }
  entries.truncate(kept);
}

bool Cq::release() {
  if (users != 0) return false;
  if (completion_events != 0) completion_events -= events->withdraw(this);
  if (async_events != 0) async_events -= state_of(context).async_events.withdraw(this);
  --host_of(context).usage.cqs;
  return true;
}

void add_cq_ops(Ops& ops) {
  const ibv_context_ops& slots = ops.slots.context.ops;
  const Personality& personality = network().personality;
  ops.set(slots._compat_create_cq, create_cq);
  if (personality.has_cq_ex) ops.set(slots._compat_create_cq, create_cq_ex, 1);
  if (personality.resizes_cq) ops.set(slots._compat_resize_cq, resize_cq);
  ops.set(slots._compat_destroy_cq, destroy_cq);
  ops.set(slots.poll_cq, poll_cq);
  ops.set(slots.req_notify_cq, req_notify_cq);
}

}  // namespace sim
