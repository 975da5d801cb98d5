#include "emul/srq/loopback_copier.h"

#include "common/log.h"
#include "emul/srq/srq_limits.h"

namespace verbshim {
namespace {

constexpr uint32_t kMaxSends = kReservedCqEntries / 2;

// The rest of the SGE in which `offset` lies.
ibv_sge sge_at(const ibv_sge* sge, uint32_t offset) {
  for (; offset >= sge->length; ++sge) offset -= sge->length;
  return {sge->addr + offset, sge->length - offset, sge->lkey};
}

}  // namespace

void LoopbackCopier::disconnect(ControlSection& section) {
  std::unique_ptr<Loopback> old = std::move(loopback_);
  section.unlocked([&] { old.reset(); });
  broken_ = false;
  sends_ = bytes_in_flight_ = 0;
}

bool LoopbackCopier::connect(ControlSection& section, ibv_cq* cq) try {
  if (is_connected()) return true;
  disconnect(section);
  loopback_ =
      section.unlocked([&] { return std::make_unique<Loopback>(ctx_.device, pd_, cq, cq); });
  advance();
  return true;
} catch (const std::exception& error) {
  log(is_busy() ? LogLevel::error : LogLevel::info,
      "%s: the CPU cannot write an SRQ's buffers, and the device does not connect to itself to "
      "copy into them: %s",
      ctx_.device.name(), error.what());
  if (is_busy()) copy_.result = IBV_WC_LOC_PROT_ERR;
  return false;
}

void LoopbackCopier::start(RecvWqeQueue& entries, Slot& source, uint32_t offset, uint32_t end) {
  entries.lend(copy_.target);
  copy_.source = &source;
  copy_.done = offset;
  copy_.end = end;
  copy_.result.reset();
  advance();
}

void LoopbackCopier::advance() {
  if (!is_busy() || copy_.result || bytes_in_flight_ != 0) return;
  if (copy_.done == copy_.end) {
    copy_.result = IBV_WC_SUCCESS;
    return;
  }
  if (!is_connected() || sends_ == kMaxSends) return;
  ibv_sge from = sge_at(copy_.source->sges.data(), copy_.done);
  ibv_sge to = sge_at(copy_.target.sges.data(), copy_.done);
  from.length = to.length = std::min({from.length, to.length, copy_.end - copy_.done});
  // The device would find this too, at the cost of the connection.
  if (!ctx_.regions.admits(to, to.length, pd_->handle, true)) {
    copy_.result = IBV_WC_LOC_PROT_ERR;
    return;
  }
  ibv_recv_wr receive{.wr_id = wr_id_, .next = nullptr, .sg_list = &to, .num_sge = 1};
  ibv_send_wr send{};
  send.wr_id = wr_id_;
  send.sg_list = &from;
  send.num_sge = 1;
  send.opcode = IBV_WR_SEND;
  // The internal CQ may be armed for solicited messages only.
  send.send_flags = IBV_SEND_SIGNALED | IBV_SEND_SOLICITED;
  ibv_recv_wr* bad_receive = nullptr;
  ibv_send_wr* bad_send = nullptr;
  broken_ = ctx_.device.ops.post_recv(loopback_->receiver(), &receive, &bad_receive) != 0 ||
            ctx_.device.ops.post_send(loopback_->sender(), &send, &bad_send) != 0;
  if (broken_) {
    copy_.result = IBV_WC_LOC_PROT_ERR;
    return;
  }
  ++sends_;
  bytes_in_flight_ = to.length;
}

void LoopbackCopier::on_completion(const ibv_wc& wc) {
  if (!is_connected() ||
      (wc.qp_num != loopback_->sender()->qp_num && wc.qp_num != loopback_->receiver()->qp_num)) {
    return;
  }
  if (wc.status != IBV_WC_SUCCESS) {
    broken_ = true;
    if (std::exchange(bytes_in_flight_, 0) != 0) copy_.result = IBV_WC_LOC_PROT_ERR;
  } else if (wc.opcode == IBV_WC_SEND) {
    --sends_;
  } else {
    copy_.done += std::exchange(bytes_in_flight_, 0);
  }
  advance();
}

Slot* LoopbackCopier::abandon(ControlSection& section, RecvWqeQueue& entries) {
  const Slot* source = copy_.source;
  disconnect(section);
  if (copy_.source != source) return nullptr;
  entries.give_back(copy_.target);
  return std::exchange(copy_.source, nullptr);
}

}  // namespace verbshim
