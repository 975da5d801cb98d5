// Chooses what a new queue pair is: the vendor's own, or one of the kinds behind a proxy.

#include "common/log.h"
#include "emul/qp/plain_qp.h"
#include "emul/rd/rd_qp.h"
#include "emul/srq/member_qp.h"
#include "emul/xrc/sender_qp.h"
#include "emul/xrc/target_qp.h"
#include "hooks/boundary.h"
#include "hooks/context.h"
#include "hooks/qp_ex.h"

namespace verbshim {
namespace {

using Record = QpRecords::Record;

bool has(const ibv_qp_init_attr_ex& attr, uint32_t field) { return (attr.comp_mask & field) != 0; }

bool has_pd(const ibv_qp_init_attr_ex& attr) {
  return has(attr, IBV_QP_INIT_ATTR_PD) && attr.pd != nullptr;
}

bool is_basic(ibv_qp_type type) {
  return type == IBV_QPT_RC || type == IBV_QPT_UC || type == IBV_QPT_UD;
}

bool wants_rd(Context& state, const ibv_qp_init_attr_ex& attr, const SharedQueue* srq) {
  if (attr.qp_type != IBV_QPT_UD || state.ctx.options.rd == RdMode::off || !state.features().rd) {
    return false;
  }
  if (attr.srq == nullptr || srq != nullptr) return true;
  if (state.ctx.options.rd == RdMode::prefer) return false;
  log(LogLevel::error,
      "%s: reliable datagrams need an emulated SRQ; remove srq = off, if it is set",
      state.ctx.device.name());
  fail(EOPNOTSUPP);
}

std::unique_ptr<QueuePair> create_xrc(Context& state, ibv_qp_init_attr_ex& attr) {
  if (attr.qp_type == IBV_QPT_XRC_RECV) {
    if (!has(attr, IBV_QP_INIT_ATTR_XRCD)) fail(EINVAL);
    return std::make_unique<XrcTargetQp>(state.domain(attr.xrcd), state.pool, attr, 0);
  }
  if (!has_pd(attr)) fail(EINVAL);
  check_pooled_send_ops(state.ctx.device, attr);
  state.begin_emulating();
  auto qp = std::make_unique<XrcSenderQp>(state.pool.get(), state.cqs.shadow(attr.send_cq), attr);
  add_pooled_builders(state.platform, qp->proxy(), attr);
  return qp;
}

std::unique_ptr<QueuePair> create_rd(Context& state, ibv_qp_init_attr_ex& attr, SharedQueue* srq) {
  check_pooled_send_ops(state.ctx.device, attr);
  ShadowCq& send_cq = state.cqs.shadow(attr.send_cq);
  ShadowCq& recv_cq = state.cqs.shadow(attr.recv_cq);
  auto qp = std::make_unique<RdQp>(state.pool.get(), state.addresses, srq, send_cq, recv_cq, attr);
  add_pooled_builders(state.platform, qp->proxy(), attr);
  return qp;
}

// What is emulated on the way to a real send queue.
struct SendGaps {
  bool inline_data = false;
  bool builders = false;
};

SendGaps find_send_gaps(Context& state, const ibv_qp_init_attr_ex& attr) {
  if (!is_basic(attr.qp_type) || !has_pd(attr) || attr.send_cq == nullptr) return {};
  const Options& options = state.ctx.options;
  Capabilities& device = state.ctx.capabilities;
  const auto seems_to_have_inline_data = [&] {
    return !device.is_known_to_lack_inline_data(attr.pd, CqProxy::real_of(attr.send_cq));
  };
  SendGaps gaps;
  gaps.inline_data = attr.cap.max_inline_data != 0 &&
                     state.emulates(options.inline_data, seems_to_have_inline_data);
  if (gaps.inline_data && attr.cap.max_inline_data > InlineSender::kMaxBytes) fail(EINVAL);
  if (!has(attr, IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)) return gaps;
  // The vendor's builders would not pass through the copy of inline data.
  gaps.builders = state.emulates(options.qp_ex, [&] { return !device.is_known_to_lack_qp_ex(); }) ||
                  (gaps.inline_data && (options.qp_ex != Emulation::off || device.has_qp_ex()));
  if (gaps.builders) check_direct_send_ops(state.ctx.device, attr);
  return gaps;
}

// Returns whether a trial finds a gap behind a queue pair that was refused, or made with less than
// was asked for. `made` is null in the first case.
bool reveals_a_gap(Context& state, const ibv_qp_init_attr_ex& asked, ibv_qp* made,
                   const ibv_qp_cap& granted) {
  if (!is_basic(asked.qp_type) || !has_pd(asked) || asked.send_cq == nullptr) return false;
  const Options& options = state.ctx.options;
  Capabilities& device = state.ctx.capabilities;
  const bool inline_data =
      asked.cap.max_inline_data != 0 && (made == nullptr || granted.max_inline_data == 0) &&
      state.emulates(options.inline_data, [&] { return device.has_inline_data(); });
  const bool builders = has(asked, IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) &&
                        (made == nullptr || ibv_qp_to_qp_ex(made) == nullptr) &&
                        state.emulates(options.qp_ex, [&] { return device.has_qp_ex(); });
  return inline_data || builders;
}

// Returns the real CQ to make the work queue with. The vendor judges a CQ that makes no sense.
ibv_cq* claim(Context& state, std::optional<CqTable::Claim>& place, ibv_cq* cq, uint32_t depth,
              bool needs_locks) {
  if (cq == nullptr || cq->context != state.ctx.device.context()) return CqProxy::real_of(cq);
  return place.emplace(state.cqs, cq, depth, needs_locks).real();
}

// For a queue pair whose sends go to the device. Returns null if the vendor's own will do.
std::unique_ptr<QueuePair> create_direct(Context& state, ibv_qp_init_attr_ex& attr,
                                         SharedQueue* srq, Record& record) {
  // These have no work queue of their own, and programs leave their CQ fields unset.
  if (attr.qp_type == IBV_QPT_XRC_RECV || has(attr, IBV_QP_INIT_ATTR_IND_TABLE)) return nullptr;
  const SendGaps gaps = find_send_gaps(state, attr);
  ibv_qp_init_attr_ex real = attr;
  real.send_cq = claim(state, record.sends, attr.send_cq, attr.cap.max_send_wr, srq != nullptr);
  if (srq == nullptr && attr.qp_type != IBV_QPT_XRC_SEND) {
    // With the device's SRQ, the program's CQ may fill with this queue pair's receives alone.
    const uint32_t depth =
        attr.srq != nullptr && attr.recv_cq != nullptr ? attr.recv_cq->cqe : attr.cap.max_recv_wr;
    real.recv_cq = claim(state, record.receives, attr.recv_cq, depth, false);
  }
  if (srq == nullptr && !gaps.inline_data && !gaps.builders && real.send_cq == attr.send_cq &&
      real.recv_cq == attr.recv_cq) {
    return nullptr;
  }
  if (gaps.builders) real.comp_mask &= ~IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
  if (gaps.inline_data) {
    real.cap.max_inline_data = 0;
    real.cap.max_send_sge = std::max(real.cap.max_send_sge, 1U);
  }

  state.begin_emulating();
  std::unique_ptr<QueuePair> qp;
  if (srq != nullptr) {
    ShadowCq& send_cq = state.cqs.shadow(attr.send_cq);
    auto member = std::make_unique<MemberQp>(*srq, send_cq, state.cqs.shadow(attr.recv_cq), real);
    if (member->overrides_rnr()) state.platform.hook_rdmacm();
    qp = std::move(member);
  } else {
    qp = std::make_unique<PlainQp>(state.ctx, real);
  }
  if (gaps.inline_data) real.cap.max_inline_data = attr.cap.max_inline_data;
  attr.cap = real.cap;
  if (gaps.inline_data) {
    qp->emulate_inline_data(attr.cap);
    state.announce(state.ctx.options.inline_data, "inline data");
  }
  if (gaps.builders) {
    add_direct_builders(state.platform, state.vendor(), qp->proxy(), attr.cap);
    state.announce(state.ctx.options.qp_ex, "ibv_qp_ex");
  } else if (has(attr, IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)) {
    pass_builders_on(state.platform, qp->proxy());
  }
  return qp;
}

// Returns null if the queue pair needs no emulation.
std::unique_ptr<QueuePair> emulate(Context& state, ibv_qp_init_attr_ex& attr, Record& record) {
  if (attr.qp_type == IBV_QPT_XRC_SEND || attr.qp_type == IBV_QPT_XRC_RECV) {
    return state.features().xrc ? create_xrc(state, attr)
                                : create_direct(state, attr, nullptr, record);
  }
  SharedQueue* srq = attr.srq != nullptr ? SrqProxy::of(attr.srq) : nullptr;
  const bool rd = wants_rd(state, attr, srq);
  if (srq == nullptr && !rd) return create_direct(state, attr, nullptr, record);
  if (!is_basic(attr.qp_type) || !has_pd(attr) || has(attr, IBV_QP_INIT_ATTR_IND_TABLE) ||
      (srq != nullptr && (srq->number() != 0 || attr.srq->context != attr.pd->context))) {
    fail(EINVAL);
  }
  state.begin_emulating();
  // In a thread domain the vendor takes no locks, and the background thread posts receives.
  attr.pd = state.without_parent(attr.pd);
  return rd ? create_rd(state, attr, srq) : create_direct(state, attr, srq, record);
}

// The program's struct ends with the last field that its comp_mask names.
ibv_qp_init_attr_ex copy_of(const ibv_qp_init_attr_ex& attr) {
  ibv_qp_init_attr_ex copy{};
  size_t length = offsetof(ibv_qp_init_attr_ex, create_flags);
  if (attr.comp_mask >= IBV_QP_INIT_ATTR_CREATE_FLAGS)
    length = offsetof(ibv_qp_init_attr_ex, rwq_ind_tbl);
  if (attr.comp_mask >= IBV_QP_INIT_ATTR_IND_TABLE)
    length = offsetof(ibv_qp_init_attr_ex, source_qpn);
  if (attr.comp_mask >= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) length = sizeof(copy);
  memcpy(&copy, &attr, length);
  if ((attr.comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS) != 0 &&
      (attr.create_flags & IBV_QP_CREATE_SOURCE_QPN) != 0) {
    copy.source_qpn = attr.source_qpn;
  }
  return copy;
}

template <typename CreateReal>
ibv_qp* create_once(Context& state, const ibv_qp_init_attr_ex& asked, ibv_qp_cap& granted,
                    CreateReal create_real) {
  return returning_object([&] {
    auto record = std::make_unique<Record>();
    record->signals_all = asked.sq_sig_all != 0;
    ibv_qp_init_attr_ex attr = asked;
    std::unique_ptr<QueuePair> qp = emulate(state, attr, *record);
    if (!qp) {
      const Device::CreatingQp creating;
      Owned<ibv_qp> real(check(create_real()), {state.vendor().destroy_qp});
      record->cap = granted;
      state.qp_records.add(real.get(), std::move(record));
      return real.release();
    }
    ibv_qp& visible = qp->proxy().qp;
    visible.send_cq = asked.send_cq;
    visible.recv_cq = asked.recv_cq;
    if (has_pd(asked)) visible.pd = asked.pd;
    record->cap = granted = attr.cap;
    state.qp_records.add(&visible, std::move(record));
    try {
      const void* queue =
          asked.qp_type == IBV_QPT_XRC_RECV ? static_cast<void*>(asked.xrcd) : visible.srq;
      state.objects.keep(&visible, std::move(qp), {visible.pd, queue});
      return &visible;
    } catch (const std::exception&) {
      state.qp_records.remove(&visible);
      throw;
    }
  });
}

template <typename CreateReal>
ibv_qp* create(Context& state, const ibv_qp_init_attr_ex& asked, ibv_qp_cap& granted,
               CreateReal create_real) {
  ibv_qp* made = create_once(state, asked, granted, create_real);
  const int error = errno;
  bool again = false;
  returning_errno([&] { again = reveals_a_gap(state, asked, made, granted); });
  if (!again || (made != nullptr && ibv_destroy_qp(made) != 0)) {
    errno = error;
    return made;
  }
  granted = asked.cap;
  return create_once(state, asked, granted, create_real);
}

ibv_qp* create_qp(ibv_pd* pd, ibv_qp_init_attr* init) {
  Context& state = Context::of(pd->context);
  ibv_qp_init_attr_ex attr{};
  memcpy(&attr, init, offsetof(ibv_qp_init_attr_ex, comp_mask));
  attr.comp_mask = IBV_QP_INIT_ATTR_PD;
  attr.pd = pd;
  return create(state, attr, init->cap, [&] { return state.vendor().create_qp(pd, init); });
}

ibv_qp* create_qp_ex(ibv_context* context, ibv_qp_init_attr_ex* init) {
  Context& state = Context::of(context);
  const auto create_real = [&] { return state.vendor().create_qp_ex(context, init); };
  if (Device::CreatingQp::is_active()) return create_real();
  return create(state, copy_of(*init), init->cap, create_real);
}

}  // namespace

void add_qp_creation_hooks(DeviceOps& ops) {
  ops.create_qp = create_qp;
  ops.create_qp_ex = create_qp_ex;
}

}  // namespace verbshim
