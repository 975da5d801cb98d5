#include "hooks/cq_proxy.h"

#include <cstring>

namespace verbshim {
namespace {

CqProxy& proxy_of(ibv_cq_ex* cq) { return *reinterpret_cast<CqProxy*>(cq); }

// Returns what ibv_poll_cq() did.
[[gnu::always_inline]] inline int take_one(CqProxy& proxy) {
  const int found = proxy.poll.load(std::memory_order_relaxed)(proxy.real, 1, &proxy.current);
  if (found == 1) [[likely]] {
    proxy.ex.wr_id = proxy.current.wr_id;
    proxy.ex.status = proxy.current.status;
  }
  return found;
}

int errno_of_poll(int found) { return found == 0 ? ENOENT : EIO; }

[[gnu::noinline]] int end_empty_batch(CqProxy& proxy, int found) {
  return proxy.batch.unlock_returning(errno_of_poll(found));
}

[[gnu::always_inline]] inline int take_first(CqProxy& proxy) {
  const int found = take_one(proxy);
  return found == 1 ? 0 : end_empty_batch(proxy, found);
}

[[gnu::noinline]] int start_contended(CqProxy& proxy) {
  proxy.batch.await_turn();
  return take_first(proxy);
}

int start_poll(ibv_cq_ex* cq, ibv_poll_cq_attr* attr) {
  if (attr->comp_mask != 0) [[unlikely]] {
    return EINVAL;
  }
  CqProxy& proxy = proxy_of(cq);
  if (!proxy.batch.enter()) [[unlikely]] {
    return start_contended(proxy);
  }
  return take_first(proxy);
}

int next_poll(ibv_cq_ex* cq) {
  const int found = take_one(proxy_of(cq));
  return found == 1 ? 0 : errno_of_poll(found);
}

template <auto kField, typename Result>
Result read_field(ibv_cq_ex* cq) {
  return proxy_of(cq).current.*kField;
}

}  // namespace

bool CqProxy::can_serve(const ibv_cq_init_attr_ex& attr) {
  const bool has_flags = (attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS) != 0;
  return (attr.wc_flags & ~uint64_t{IBV_WC_STANDARD_FLAGS}) == 0 &&
         (attr.comp_mask & ~uint32_t{IBV_CQ_INIT_ATTR_MASK_FLAGS}) == 0 &&
         (!has_flags || (attr.flags & ~uint32_t{IBV_CREATE_CQ_ATTR_SINGLE_THREADED}) == 0);
}

CqProxy::CqProxy(DeviceContext& ctx, int entries, ibv_comp_channel* channel, int vector)
    : room{}, poll(ctx.device.ops.poll_cq) {
  cq.context = ctx.device.context();
  cq.channel = channel;
  cq.handle = kProxyHandle;
  real = backing.emplace(ctx, cq, entries, vector).get();
  cq.cqe = real->cqe;

  ex.start_poll = start_poll;
  ex.next_poll = next_poll;
  ex.end_poll = [](ibv_cq_ex* self) { proxy_of(self).batch.unlock_returning(0); };
  ex.read_opcode = read_field<&ibv_wc::opcode>;
  ex.read_vendor_err = read_field<&ibv_wc::vendor_err>;
  ex.read_byte_len = read_field<&ibv_wc::byte_len>;
  ex.read_imm_data = [](ibv_cq_ex* self) { return proxy_of(self).current.imm_data; };
  ex.read_qp_num = read_field<&ibv_wc::qp_num>;
  ex.read_src_qp = read_field<&ibv_wc::src_qp>;
  ex.read_wc_flags = read_field<&ibv_wc::wc_flags>;
  ex.read_slid = read_field<&ibv_wc::slid>;
  ex.read_sl = read_field<&ibv_wc::sl>;
  ex.read_dlid_path_bits = read_field<&ibv_wc::dlid_path_bits>;
}

}  // namespace verbshim
