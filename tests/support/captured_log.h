#pragma once

#include <gtest/gtest.h>

#include <cstdio>
#include <fstream>
#include <iterator>
#include <string>

namespace verbshim::test {

// The lines that the plugin logs while this exists. They are shown if the test has failed.
class CapturedLog {
 public:
  CapturedLog() { testing::internal::CaptureStderr(); }
  CapturedLog(const CapturedLog&) = delete;
  CapturedLog& operator=(const CapturedLog&) = delete;
  ~CapturedLog() {
    const std::string text = testing::internal::GetCapturedStderr();
    if (testing::Test::HasFailure()) std::fputs(text.c_str(), stderr);
  }

  // It reads the capture's file, since ending the capture would lose what other threads log then.
  // NOLINTNEXTLINE(readability-convert-member-functions-to-static): it needs a live capture.
  [[nodiscard]] size_t count(const std::string& words) const {
    std::ifstream file("/proc/self/fd/2");
    const std::string text(std::istreambuf_iterator<char>(file), {});
    size_t found = 0;
    for (size_t at = 0; (at = text.find(words, at)) != std::string::npos; ++at) ++found;
    return found;
  }
};

}  // namespace verbshim::test
