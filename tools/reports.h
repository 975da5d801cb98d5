#pragma once

#include "tools/commands.h"
#include "tools/counter_reader.h"

// What the commands find out. text.cpp and json.cpp each print all of it.
namespace verbshim::tools {

struct Libibverbs {
  std::string path;
  unsigned private_abi = 0;
  std::string provider_folder;
  std::string driver_folder;
};

struct Device {
  std::string name;
  std::string transport;
  std::string hardware;
};

struct Advice {
  std::string problem;
  std::string remedy;
};

struct FeatureState {
  std::string feature;
  std::string state;   // native, emulated, off or unknown
  std::string reason;  // For the last two, and where an emulation is limited.
};

struct SettingState {
  std::string key;
  std::string value;
  std::string origin;

  bool operator==(const SettingState&) const = default;
};

struct DeviceStatus {
  Device device;
  std::vector<FeatureState> features;
  std::vector<SettingState> settings;
};

struct StatusReport {
  Libibverbs libibverbs;
  std::string plugin;  // The file that programs load; empty if they load none.
  std::vector<DeviceStatus> devices;
  std::string settings_file;
  bool settings_file_exists = false;
  std::vector<SettingState> settings;
  std::vector<Advice> problems;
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

struct StatsReport {
  double seconds_since_epoch = 0;
  std::vector<ProcessCounters> processes;
  std::vector<Advice> problems;
};

void print_text(const StatusReport& report);
void print_text(const CheckReport& report);
void print_text(const StatsReport& report);
void print_json(const StatusReport& report);
void print_json(const CheckReport& report);
void print_json(const StatsReport& report);

// One line on stderr, for the command's own failures.
void print_error(const std::string& message);

template <class Report>
void print(const Report& report, Format format) {
  format == Format::json ? print_json(report) : print_text(report);
}

}  // namespace verbshim::tools
