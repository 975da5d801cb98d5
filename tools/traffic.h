#pragma once

#include <span>

#include "tools/loopback.h"

namespace verbshim::tools {

// One way for messages to go. They are received through `srq` if there is one.
struct Path {
  ibv_qp* sender;
  ibv_qp* receiver;
  ibv_srq* srq;
  ibv_send_wr addressing{};
};

// Sends bursts of distinct messages and verifies every byte of them, by the verbs that the
// workbench was made for.
class Traffic {
 public:
  explicit Traffic(const Workbench& bench);

  // Says what it did.
  std::string exercise(std::span<const Path> paths);
  // The two halves of one burst.
  void send_burst(const Path& path);
  void verify_burst(const Path& path);

 private:
  uint8_t* outgoing(size_t index);
  uint8_t* incoming(size_t index);
  ibv_sge sge(const uint8_t* data, uint32_t length) const;
  void post_receive(const Path& path, size_t index);
  void post_send(const Path& path, size_t index);
  void verify(const Path& path, size_t index);
  ibv_wc await_success(ibv_cq* cq, const std::string& what) const;

  const Workbench& bench_;
  std::vector<uint8_t> memory_;
  Owned<ibv_mr> region_;
  uint32_t noise_ = 1;
};

}  // namespace verbshim::tools
