#pragma once

#include <span>

#include "tools/verbs/connections.h"

namespace verbshim::tools {

// Throws unless it is a success. `what` names the request.
void expect_success(const ibv_wc& completion, const char* what);

// Sends bursts of distinct messages and verifies every byte of them, by the verbs that the
// workbench was made for.
class Traffic {
 public:
  Traffic(TestBed& bed, const Workbench& bench);

  // Says what it did.
  std::string exercise(std::span<const Path> paths);
  // The same with one message of one byte.
  std::string probe(const Path& path);
  // The two halves of one burst.
  void send_burst(const Path& path);
  void verify_burst(const Path& path);

 private:
  uint8_t* outgoing(size_t index);
  uint8_t* incoming(size_t index);
  ibv_sge sge(const uint8_t* data, uint32_t length) const;
  void send(const Path& path, size_t messages);
  void post_send(const Path& path, size_t index);
  void verify(const Path& path, size_t index);
  ibv_wc await_success(ibv_cq* cq, const std::string& what) const;

  TestBed& bed_;
  const Workbench& bench_;
  std::vector<uint8_t> memory_;
  Owned<ibv_mr> region_;
  // Both ends send the same noise, each with its own mask, so that neither passes by hearing
  // itself.
  uint32_t noise_ = 1;
  uint8_t mask_;
  uint8_t other_mask_;
};

}  // namespace verbshim::tools
