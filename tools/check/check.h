#pragma once

#include "tools/hosts/meeting.h"

namespace verbshim::tools {

struct CheckRequest {
  PortChoice choice;  // In loopback, no device stands for all.
  Meeting meeting;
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

struct HostsReport {
  Findings findings;
  bool is_complete = false;  // Whether every test was run.
};

ExitCode check_in_loopback(const PortChoice& choice, Format format);
ExitCode check_between_hosts(const CheckRequest& request, Format format);

void print_text(const CheckReport& report);
void print_json(const CheckReport& report);
void print_text(const HostsReport& report);
void print_json(const HostsReport& report);

}  // namespace verbshim::tools
