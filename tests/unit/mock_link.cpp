#include "tests/unit/mock_link.h"

namespace verbshim::test {
namespace {

// Buffer 0 is for sends. Each other one is for the receive with that wr_id.
constexpr size_t kMockBufferBytes = 32 << 10;

}  // namespace

MockLink::MockLink(const Device& device)
    : cq_(device.make_cq()),
      memory_(device.pd(), (kDepth + 1) * kMockBufferBytes),
      qp_(make_qp(device.pd(), {.send_cq = cq_.get()})) {}

void MockLink::post_receives() {
  for (uint64_t id = 1; id <= kDepth; ++id)
    post_recv(qp(), id, memory_.sge(id * kMockBufferBytes, kMockBufferBytes));
}

bool MockLink::send(const Bytes& frame, Send how) {
  std::ranges::copy(frame, memory_.data());
  how.sge = memory_.sge(0, frame.size());
  post_send(qp(), how);
  while (const auto wc = try_completion(cq_.get(), 20)) {
    if (wc->status != IBV_WC_SUCCESS) return false;
    if (wc->wr_id == 0) return true;
    on_completion(*wc);
  }
  return false;
}

void MockLink::on_completion(const ibv_wc& wc) {
  if (wc.status != IBV_WC_SUCCESS || wc.wr_id == 0) return;
  const size_t offset = wc.wr_id * kMockBufferBytes;
  wire::Reader reader(std::as_bytes(memory_.bytes(offset, wc.byte_len)));
  if (wire::FrameHeader start{}; reader.read(start) && on(start))
    wire::for_each_record(reader, *this);
  post_recv(qp(), wc.wr_id, memory_.sge(offset, kMockBufferBytes));
  ++posted_;
}

}  // namespace verbshim::test
