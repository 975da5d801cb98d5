#pragma once

#include "tools/exit_code.h"
#include "tools/reports.h"

namespace verbshim::tools {

struct CheckRequest {
  std::string device;  // Empty for all.
  int port = 0;        // Zero for the first active one.
  int gid_index = -1;  // Negative for the most suitable one.
};

struct TestResult {
  std::string name;
  bool passed = false;
  std::string detail;
  std::vector<std::string> log;  // What the libraries wrote, if it failed.
};

struct DeviceCheck {
  Device device;
  std::string address;
  std::vector<TestResult> tests;
};

struct CheckReport {
  std::string system;
  std::string locked_memory_limit;
  Libibverbs libibverbs;
  std::string plugin;
  std::vector<DeviceCheck> devices;
  std::vector<Advice> problems;
};

ExitCode check(const CheckRequest& request, Format format);

void print_text(const CheckReport& report);
void print_json(const CheckReport& report);

}  // namespace verbshim::tools
