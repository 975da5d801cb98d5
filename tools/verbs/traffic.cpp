#include "tools/verbs/traffic.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <stdexcept>

namespace verbshim::tools {
namespace {

// Around the sizes at which a message needs another packet, or takes another path in the plugin.
constexpr std::array<uint32_t, 8> kSizes{1, 63, 256, 1025, 4096, 8192, 8193, 40000};
constexpr uint32_t kSlotBytes = sizeof(ibv_grh) + kSizes.back();
constexpr uint32_t kRounds = 4;

// As ibv_poll_cq() for one completion.
int poll_extended(ibv_cq* plain, ibv_wc& completion) {
  auto* cq = reinterpret_cast<ibv_cq_ex*>(plain);
  ibv_poll_cq_attr attributes{};
  if (const int error = ibv_start_poll(cq, &attributes)) return error == ENOENT ? 0 : -1;
  completion.wr_id = cq->wr_id;
  completion.status = cq->status;
  completion.qp_num = ibv_wc_read_qp_num(cq);
  completion.byte_len = ibv_wc_read_byte_len(cq);
  ibv_end_poll(cq);
  return 1;
}

void post_extended(ibv_qp* plain, const ibv_sge& buffer) {
  ibv_qp_ex* qp = ibv_qp_to_qp_ex(plain);
  if (qp == nullptr) fail("ibv_qp_to_qp_ex", EOPNOTSUPP);
  ibv_wr_start(qp);
  qp->wr_flags = IBV_SEND_SIGNALED;
  ibv_wr_send(qp);
  ibv_wr_set_sge(qp, buffer.lkey, buffer.addr, buffer.length);
  must(ibv_wr_complete(qp), "ibv_wr_complete");
}

}  // namespace

void expect_success(const ibv_wc& completion, const char* what) {
  if (completion.status == IBV_WC_SUCCESS) return;
  const std::string fault = std::string(what) + " failed: " + ibv_wc_status_str(completion.status);
  if (completion.status == IBV_WC_RETRY_EXC_ERR) throw NoAnswer(fault);
  throw std::runtime_error(fault);
}

Traffic::Traffic(TestBed& bed, const Workbench& bench)
    : bed_(bed),
      bench_(bench),
      memory_(2 * kSizes.size() * kSlotBytes),
      region_(own(
          ibv_reg_mr(bench.pd.get(), memory_.data(), memory_.size(), int{IBV_ACCESS_LOCAL_WRITE}),
          ibv_dereg_mr, "ibv_reg_mr")),
      mask_(bed.is_server ? UINT8_MAX : 0),
      other_mask_(bed.exchange(mask_)) {}

std::string Traffic::exercise(std::span<const Path> paths) {
  for (uint32_t round = 0; round < kRounds; ++round) {
    send_burst(paths[round % paths.size()]);
    verify_burst(paths[round % paths.size()]);
  }
  bed_.wait_for_other_end();
  return std::to_string(kRounds * kSizes.size()) + " messages of " +
         std::to_string(kSizes.front()) + " to " + std::to_string(kSizes.back()) +
         " bytes verified";
}

std::string Traffic::probe(const Path& path) {
  send(path, 1);
  verify(path, 0);
  bed_.wait_for_other_end();
  return "1 byte verified";
}

void Traffic::send_burst(const Path& path) { send(path, kSizes.size()); }

void Traffic::send(const Path& path, size_t messages) {
  for (size_t i = 0; i < messages; ++i) path.post_receive(sge(incoming(i), kSlotBytes), i);
  bed_.wait_for_other_end();
  for (size_t i = 0; i < messages; ++i) post_send(path, i);
  for (size_t i = 0; i < messages; ++i) await_success(bench_.send_cq.get(), "a send");
}

void Traffic::verify_burst(const Path& path) {
  for (size_t i = 0; i < kSizes.size(); ++i) verify(path, i);
}

uint8_t* Traffic::outgoing(size_t index) { return &memory_[2 * index * kSlotBytes]; }
uint8_t* Traffic::incoming(size_t index) { return outgoing(index) + kSlotBytes; }

ibv_sge Traffic::sge(const uint8_t* data, uint32_t length) const {
  return {reinterpret_cast<uintptr_t>(data), length, region_->lkey};
}

ibv_wc Traffic::await_success(ibv_cq* cq, const std::string& what) const {
  constexpr std::chrono::seconds kTimeout{15};
  const auto deadline = std::chrono::steady_clock::now() + kTimeout;
  ibv_wc completion{};
  int count = 0;
  while ((count = bench_.verbs.cq_ex ? poll_extended(cq, completion)
                                     : ibv_poll_cq(cq, 1, &completion)) == 0) {
    if (std::chrono::steady_clock::now() > deadline) {
      throw NoAnswer(what + " did not complete in " + std::to_string(kTimeout.count()) + " s");
    }
    bed_.check_other_end();
    usleep(100);
  }
  if (count < 0) throw std::runtime_error("polling failed");
  expect_success(completion, what.c_str());
  return completion;
}

void Traffic::post_send(const Path& path, size_t index) {
  std::generate_n(outgoing(index), kSizes[index], [this] {
    noise_ = noise_ * 1664525 + 1013904223;
    return (noise_ >> 24) ^ mask_;
  });
  const ibv_sge buffer = sge(outgoing(index), kSizes[index]);
  if (bench_.verbs.qp_ex) return post_extended(path.sender, buffer);
  if (kSizes[index] > bench_.verbs.inline_bytes) return path.post_send(buffer);
  // Inline data needs no key and is taken at the call, so it comes from memory that is about to go.
  const std::vector<uint8_t> unregistered(outgoing(index), outgoing(index) + kSizes[index]);
  path.post_send({reinterpret_cast<uintptr_t>(unregistered.data()), kSizes[index], 0},
                 IBV_SEND_INLINE);
}

void Traffic::verify(const Path& path, size_t index) {
  const std::string name = "the receive of " + std::to_string(kSizes[index]) + " bytes";
  const ibv_wc completion = await_success(bench_.receive_cq.get(), name);
  const auto expect = [&](bool holds, const char* fault) {
    if (!holds) throw std::runtime_error(name + " " + fault);
  };
  const uint32_t header = path.header_bytes();
  const auto same = [this](uint8_t sent, uint8_t got) {
    return (sent ^ mask_) == (got ^ other_mask_);
  };
  expect(completion.wr_id == index, "came out of order");
  expect(completion.qp_num == path.receiver->qp_num, "names the wrong queue pair");
  expect(completion.byte_len == header + kSizes[index], "has the wrong length");
  expect(
      std::equal(outgoing(index), outgoing(index) + kSizes[index], incoming(index) + header, same),
      "holds wrong data");
}

}  // namespace verbshim::tools
